"""Keep a prefix through a tool call: an agent that has called a tool will soon be back.

After the time to live of Continuum (Li et al., 2025). Give it a trace that tells tools from people,
such as WEKA's folder, or nothing for made-up traffic.
"""

import sys
from collections.abc import Iterator
from typing import Any

import kvreplay


class KeepThroughToolCall(kvreplay.EvictionPolicy):
    def keep_s(self, prefix: kvreplay.CachedPrefix) -> float:
        return 30.0 if prefix.waits_for_tool else 0.0


def traffic() -> Iterator[dict[str, Any]]:
    """An agent starts every 30 s and takes 10 turns, 20 s apart. Each second brings one chat."""

    def row(second: int, owner: int, blocks: int, calls_tool: bool) -> dict[str, Any]:
        lengths = {"input_length": 512 * blocks, "output_length": 50, "session_id": owner}
        ids, stop = range(100 * owner, 100 * owner + blocks), "tool_use" if calls_tool else "stop"
        return {"timestamp": 1000 * second, "hash_ids": ids, "stop_reason": stop, **lengths}

    for second in range(800):
        yield row(second, 100 + second, 8, False)
    for agent in range(20):
        for turn in range(10):
            yield row(30 * agent + 20 * turn, agent, 10 + 2 * turn, turn < 9)


if __name__ == "__main__":
    paths = sys.argv[1:]
    sessions, gpu, size = (12, "b200", "500ktok") if paths else (None, "h20", "200blocks")
    for policy in (KeepThroughToolCall, "lru"):
        trace, cache = paths if paths else [*traffic()], (policy, size)
        summary = kvreplay.run(trace, cache=cache, sessions=sessions, gpu=gpu, gpus=1).summary
        print(f"{summary.caches[0].spec}: hit rate {summary.serving[0].hit_rate:.1%}")
