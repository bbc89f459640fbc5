"""Keep a context through a short tool call, swap it out for a long one, and drop a finished one.

After InferCept (Abhyankar et al., ICML 2024), which weighs the memory that each choice wastes.
"""

from collections.abc import Iterator
from typing import Any

import kvreplay

PAUSE_S = {"calculator": 4, "person": 60}


class KeepOrSwap(kvreplay.Scheduler):
    def on_finish(self, request: kvreplay.ActiveRequest) -> kvreplay.KvAction:
        pause_s = PAUSE_S.get(request.tags["tool"])
        if pause_s is None:
            return kvreplay.DROP
        return kvreplay.KEEP if pause_s < 10 else kvreplay.SWAP


def traffic() -> Iterator[dict[str, Any]]:
    """Each second brings a chat of one turn, and every ten an agent that takes six."""

    def row(second: int, owner: int, blocks: int, tool: str) -> dict[str, Any]:
        lengths = {"input_length": 512 * blocks, "output_length": 20, "tool": tool}
        return {"timestamp": second, "hash_ids": range(99 * owner, 99 * owner + blocks), **lengths}

    for second in range(600):
        yield row(second, 100 + second, 6, "none")
    for agent in range(30):
        tool = "person" if agent % 2 else "calculator"
        for turn in range(6):
            yield row(10 * agent + PAUSE_S[tool] * turn, agent, 20 + turn, tool if turn < 5 else "")


if __name__ == "__main__":
    memory: dict[str, Any] = {"kv_pool": "60ktok", "tier": "host:200ktok:write-back"}
    for scheduler in (KeepOrSwap, "vllm"):
        summary = kvreplay.run(
            [*traffic()], scheduler=scheduler, keep="tool", time_unit="s", gpus=1, **memory
        ).summary
        print(f"{summary.settings['scheduler']}: hit rate {summary.serving[0].hit_rate:.1%}")
