"""What `steadystep doctor` runs: two probes that test each other, and then a small job."""
