"""A cluster's jobs and logs, for `status`, `logs` and `retry`."""
