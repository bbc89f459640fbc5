"""Admit first the request whose task has had the least service so far, on any replica.

The program-level attained service (PLAS) of Autellix (Luo et al., 2025). Every replica's queue
counts in one table, which is `shared`.
"""

from collections import Counter
from typing import Any

import kvreplay


class LeastServedTask(kvreplay.QueueOrder):
    def __init__(self) -> None:
        self.admitted_s: dict[int, float] = {}

    def priority(self, request: kvreplay.Request, cached_tokens: int) -> kvreplay.Order:
        return self.shared[request.task], request.arrival_s

    def on_event(self, event: kvreplay.Event, cluster: kvreplay.Cluster) -> None:
        if (request := event.request) and event.kind == "admitted":
            self.admitted_s[request.request] = event.now_s
        elif request and event.kind in ("finished", "preempted"):
            self.shared[request.task] += event.now_s - self.admitted_s.pop(request.request, 0)


if __name__ == "__main__":
    lengths = {"input_length": 1000, "output_length": 100}
    # A task starts every second. One in five takes 30 turns, and the others take two.
    trace = [
        {"session_id": task, **({"delay": 0} if turn else {"timestamp": 1000 * task}), **lengths}
        for task in range(120)
        for turn in range(2 if task % 5 else 30)
    ]
    common: dict[str, Any] = {
        "gpus": 2,
        "max_seqs": 4,
        "layout": "colocated",
        "prompts": "whole",
    }
    for queue in (LeastServedTask, "fcfs"):
        summary = kvreplay.run(trace, queue=queue, shared=Counter, time_unit="ms", **common).summary
        task_s = summary.serving[0].task_s.p50 or 0
        print(f"{summary.settings['queue']}: median task {1000 * task_s:,.0f} ms")
