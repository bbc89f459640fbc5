"""First in, first out, among the leaves."""

# Compiled by mypyc.
from kvreplay.cache.extent import Extent
from kvreplay.cache.policy import Policy


class Fifo(Policy):
    def rank(self, extent: Extent) -> float:
        return float(extent.created)
