"""Pure: what to do about a job, and what its status says."""
