"""Loading samples in the order of the job, and seeding what is random."""
