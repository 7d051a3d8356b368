"""Copies a run to this machine, for `fetch`."""
