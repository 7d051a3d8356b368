"""The operator's process: leadership, watches and metrics."""
