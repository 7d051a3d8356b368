"""Where a job's pods can go, and when they must move: the scheduler's refusals, drains, and Kueue. Pure."""
