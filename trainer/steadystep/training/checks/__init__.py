"""What one worker measures so that the job can check itself: digests, probes, and the time that a step takes."""
