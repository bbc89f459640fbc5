"""Evict by recency and by the compute that a prefix saves for each of its bytes.

After Marconi (Pan et al., MLSys 2025). A hybrid model's checkpoint is as large at any depth, so a
deep one saves the most. Recency changes with time, so the policy asks to be ranked again.
"""

from typing import Any

import kvreplay


class FlopsPerByte(kvreplay.EvictionPolicy):
    rerank_s = 1.0

    def __init__(self, weight: float = 0.5) -> None:
        self.weight, self.most = weight, 1e-12

    def rank(self, prefix: kvreplay.CachedPrefix) -> float:
        recency = 1 / (1 + (prefix.now_s - prefix.last_used_s) / 60)
        saved = prefix.depth_tokens if prefix.is_checkpoint else prefix.tokens
        self.most = max(self.most, efficiency := saved / prefix.bytes)
        return recency + self.weight * efficiency / self.most


if __name__ == "__main__":
    common: dict[str, Any] = {"model": "qwen3.5-35b-a3b", "layout": "none"}
    result = kvreplay.run("traces/w600.jsonl", cache=[(FlopsPerByte, "8GB"), "lru:8GB"], **common)
    for cache in result.summary.caches:
        print(f"{cache.spec}: hit rate {cache.hit_rate:.1%}")
