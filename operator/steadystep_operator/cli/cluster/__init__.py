"""Reads a cluster's jobs and logs, for `status` and `logs`."""
