"""Pure: a snapshot of nodes and jobs in, grants out."""
