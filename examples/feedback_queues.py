"""Demote a request each time that its tokens double, and preempt it for one of a higher queue.

The multi-level feedback queue of FastServe (Wu et al., 2023). The scheduler tells the queue each
request's level through `shared`.
"""

from random import Random
from typing import Any

import kvreplay


def level(request: kvreplay.ActiveRequest) -> int:
    return (request.generated_tokens // 64).bit_length()


class ByLevel(kvreplay.QueueOrder):
    def priority(self, request: kvreplay.Request, cached_tokens: int) -> kvreplay.Order:
        return self.shared.pop(request.request, 0), request.arrival_s


class PreemptTheLong(kvreplay.Scheduler):
    def preempt(self, replica: kvreplay.ReplicaState) -> list[kvreplay.ActiveRequest]:
        if len(running := replica.running) < replica.max_seqs or not (queue := replica.waiting):
            return []
        lowest = max(running, key=level)
        if level(lowest) <= min(map(level, queue)):
            return []
        self.shared[lowest.request] = level(lowest)
        return [lowest]


if __name__ == "__main__":
    draw = Random(0)
    outputs = [2000 if draw.random() < 0.1 else 50 for _ in range(600)]
    trace = [
        {"timestamp": 520 * n, "input_length": 512, "output_length": tokens, "hash_ids": [n]}
        for n, tokens in enumerate(outputs)
    ]
    common: dict[str, Any] = {"gpus": 1, "max_seqs": 8, "block_size": 512, "time_unit": "ms"}
    own = kvreplay.run(trace, queue=ByLevel, scheduler=PreemptTheLong, shared={}, **common)
    for name, result in (("feedback queues", own), ("fcfs", kvreplay.run(trace, **common))):
        print(f"{name}: mean end to end {result.summary.serving[0].e2e_ms.mean:,.0f} ms")
