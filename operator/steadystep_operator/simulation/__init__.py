"""Replays a workload through the real allocator, on measured step times and gradient noise."""
