"""Runs a user's `EvictionPolicy` in the pool."""

# Compiled by mypyc.
from kvreplay.cache.extent import Extent
from kvreplay.cache.policy import Policy
from kvreplay.interfaces import CachedPrefix, EvictionPolicy
from kvreplay.plugins import failure, number


class PluginPolicy(Policy):
    def __init__(self, plugin: EvictionPolicy, ticks_per_s: float) -> None:
        super().__init__()
        self.plugin = plugin
        self.ticks_per_s = ticks_per_s
        self.whole_nodes = bool(plugin.whole_nodes)

    def rank(self, extent: Extent) -> float:
        prefix = CachedPrefix(
            extent.created,
            extent.used,
            float(extent.used_at) / self.ticks_per_s,
            extent.uses,
            extent.request,
            extent.prompt_blocks,
        )
        try:
            answer = self.plugin.rank(prefix)
        except Exception as error:
            raise failure(self.plugin, extent.request, error) from error
        return number(self.plugin, extent.request, answer)
