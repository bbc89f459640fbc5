"""An eviction policy: a long prompt is dear to recompute, so it may stay idle for longer."""

import kvreplay


class KeepLongPrompts(kvreplay.EvictionPolicy):
    def rank(self, prefix: kvreplay.CachedPrefix) -> float:
        return prefix.last_used_s + 0.5 * prefix.prompt_blocks


if __name__ == "__main__":
    result = kvreplay.run(
        "traces/w600.jsonl", cache=[(KeepLongPrompts, "8GB"), "lru:8GB"], layout="none"
    )
    for cache in result.to_dict()["caches"]:
        print(f"{cache['spec']}: hit rate {cache['hit_rate']:.1%}")
