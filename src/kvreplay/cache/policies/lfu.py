"""Least frequently used, then least recently. A count is lost with its block."""

# Compiled by mypyc.
from kvreplay.cache.extent import Extent
from kvreplay.cache.policy import Policy


class Lfu(Policy):
    def rank(self, extent: Extent) -> float:
        return float(extent.uses)
