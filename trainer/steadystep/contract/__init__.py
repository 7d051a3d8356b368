"""What the operator and the trainer must agree on. Pure: no torch, no Kubernetes."""
