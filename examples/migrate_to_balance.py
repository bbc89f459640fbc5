"""Move a decoding request from the replica with the most KV in use to the one with the least.

After Llumnix (Sun et al., OSDI 2024). No router can balance replies whose lengths it cannot know.
"""

from random import Random
from typing import Any

import kvreplay


class MigrateToBalance(kvreplay.Router):
    tick_s = 0.5

    def on_event(self, event: kvreplay.Event, cluster: kvreplay.Cluster) -> None:
        if event.kind != "tick":
            return
        pool = cluster.prefill
        used = pool.kv_used
        full, free = int(used.argmax()), int(used.argmin())
        spare_tokens = (used[full] - used[free]) * pool.block_size / 2
        movable = [
            each
            for each in cluster.running(pool.ids[full])
            if 0 < each.generated_tokens < spare_tokens - each.input_tokens
        ]
        if movable and used[full] > 0.7 * pool.kv_capacity[full]:
            longest = max(movable, key=lambda each: each.generated_tokens)
            cluster.migrate(longest, pool.ids[free])


if __name__ == "__main__":
    draw = Random(0)
    outputs = [6000 if draw.random() < 0.15 else 100 for _ in range(1500)]
    trace = [
        {"timestamp": 450 * n, "input_length": 500, "output_length": tokens}
        for n, tokens in enumerate(outputs)
    ]
    common: dict[str, Any] = {"gpus": 4, "kv_pool": "50ktok", "layout": "colocated"}
    for router in (MigrateToBalance, "kv-aware"):
        result = kvreplay.run(trace, router=router, time_unit="ms", **common)
        gap_ms = result.latencies["colocated"]["longest_gap_ms"].quantile(0.99)
        print(f"{result.summary.settings['router']}: longest gap p99 {gap_ms:,.0f} ms")
