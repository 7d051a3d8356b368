"""A worker's connection to its agent, its standby or nobody, and what it reports over that."""
