"""Load the prefixes of the next requests in a queue from disk, while they wait for their turn.

The scheduler-aware fetching of CachedAttention (Gao et al., USENIX ATC 2024).
"""

from typing import Any

import kvreplay


class PrefetchQueued(kvreplay.Router):
    tick_s = 0.05

    def __init__(self, ahead: int = 2) -> None:
        self.ahead = ahead

    def on_event(self, event: kvreplay.Event, cluster: kvreplay.Cluster) -> None:
        for replica in cluster.prefill.ids if event.kind == "tick" else ():
            for request in cluster.waiting(replica)[: self.ahead]:
                cluster.prefetch(request, replica)


if __name__ == "__main__":
    lengths = {"input_length": 512 * 20 + 100, "output_length": 100}
    # Forty conversations, whose turns come eight at a time.
    trace = [
        {"timestamp": 20 * (n // 8), "hash_ids": range(n % 40 * 20, n % 40 * 20 + 20), **lengths}
        for n in range(400)
    ]
    common: dict[str, Any] = {"gpus": 1, "max_seqs": 2, "kv_pool": "60ktok", "warmup": 0.2}
    for router in (PrefetchQueued, "kv-aware"):
        summary = kvreplay.run(
            trace, router=router, tier="ssd:1TB:3GB/s", time_unit="s", block_size=512, **common
        ).summary
        print(f"{summary.settings['router']}: mean TTFT {summary.serving[0].ttft_ms.mean:,.0f} ms")
