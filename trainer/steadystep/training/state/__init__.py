"""What the state of a job is, and how it is copied and serialized."""
