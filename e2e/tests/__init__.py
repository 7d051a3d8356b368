"""What a user does on a cluster, done with kubectl."""
