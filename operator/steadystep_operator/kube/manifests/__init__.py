"""Pure: the pods and other objects that a job owns."""
