"""Goodput: the progress that a job makes in a second, from its gradient noise and the times of its steps."""
