"""resizeStrategy Relaunch: a standby takes the place of each worker, and runs the script once for each generation."""
