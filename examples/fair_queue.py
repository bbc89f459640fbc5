"""Fair queueing between tenants: admit from the one that has been served the fewest tokens.

The virtual token counter (VTC) of Sheng et al., OSDI 2024. Output is charged when a request ends.
"""

from collections import Counter
from collections.abc import Sequence

import kvreplay


class VirtualTokenCounter(kvreplay.QueueOrder):
    def __init__(self) -> None:
        self.served: Counter[str] = Counter()
        self.queued: Counter[str] = Counter()

    def priority(self, request: kvreplay.Request, cached_tokens: int) -> float:
        tenant = request.tags["tenant"]
        if not self.queued[tenant]:  # time away earns no credit
            least = min((self.served[other] for other in +self.queued), default=0)
            self.served[tenant] = max(self.served[tenant], least)
        self.queued[tenant] += 1
        return 0.0

    def pick(self, waiting: Sequence[kvreplay.Request], now_s: float) -> int:
        return min(range(len(waiting)), key=lambda n: self.served[waiting[n].tags["tenant"]])

    def on_event(self, event: kvreplay.Event, cluster: kvreplay.Cluster) -> None:
        if (request := event.request) and event.kind == "admitted":
            self.queued.subtract({request.tags["tenant"]: self.queued[request.tags["tenant"]] > 0})
            self.served[request.tags["tenant"]] += request.input_tokens
        elif request and event.kind == "finished":
            self.served[request.tags["tenant"]] += 2 * request.output_tokens


if __name__ == "__main__":
    lengths = {"input_length": 2000, "output_length": 50}
    trace = [
        {"timestamp": 100 * n, "tenant": "heavy" if n % 10 else "light", **lengths}
        for n in range(600)
    ]
    for queue in (VirtualTokenCounter, "fcfs"):
        summary = kvreplay.run(trace, queue=queue, class_by="tenant", gpus=1).summary
        ttft_ms = summary.serving[0].classes["light"].ttft_ms.p90
        print(f"{summary.settings['queue']}: the light tenant's TTFT p90 {ttft_ms:,.0f} ms")
