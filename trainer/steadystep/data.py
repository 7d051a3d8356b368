"""Streams, mixtures, and orders for map-style datasets. Each gives the same samples at every step, at any size."""

from steadystep.training.data.orders import ByLength, Sequential, Weighted
from steadystep.training.data.streams.sources import Mix, Stream

__all__ = ["ByLength", "Mix", "Sequential", "Stream", "Weighted"]
