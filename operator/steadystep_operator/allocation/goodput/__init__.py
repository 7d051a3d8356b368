"""Divides contended GPUs by how much they speed each job up."""
