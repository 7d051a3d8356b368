"""Pure: what is kept of jobs, pods, nodes and quotas."""
