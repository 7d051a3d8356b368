"""Streams and mixtures. The main worker reads the shards, and sends each step's samples to all."""
