"""What `steadystep submit` does: packs a folder, adds it to a job, and hands both to a cluster."""
