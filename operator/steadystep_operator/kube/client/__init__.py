"""Requests to the API server, and the cache of its answers."""
