"""What plug-ins can look up about a request from its row."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from kvreplay.arrays import Ints, Prompts, times_seen
from kvreplay.config.slo import Slo

_ODD = np.uint64(0x9E3779B97F4A7C15)
_LOW_63 = np.uint64(2**63 - 1)


class Tag(NamedTuple):
    """One of the user's own columns."""

    codes: Ints  # for each request, an index into `values`
    values: tuple[Any, ...]  # of one type, or None

    def listed(self, rows: slice = slice(None)) -> list[Any]:
        return [self.values[code] for code in self.codes[rows].tolist()]

    @property
    def kind(self) -> type:
        return next((type(value) for value in self.values if value is not None), str)


class Agents(NamedTuple):
    """An element a request."""

    task: Ints
    parent: Ints  # -1 for none
    waits_for_tool: Ints | None


@dataclass(frozen=True, eq=False)
class RequestFacts:
    prompts: Prompts
    conversation: Ints
    tags: Mapping[str, Tag]
    agents: Agents | None = None
    slos: tuple[Slo, ...] = field(default=())  # by class
    class_of: Ints | None = None  # by request

    def __deepcopy__(self, _: object) -> "RequestFacts":
        return self

    def tags_of(self, request: int) -> dict[str, Any]:
        return {name: tag.values[tag.codes[request]] for name, tag in self.tags.items()}

    def task_of(self, request: int) -> int:
        return int((self.agents.task if self.agents else self.conversation)[request])

    def parent_of(self, request: int) -> int | None:
        parent = int(self.agents.parent[request]) if self.agents else -1
        return None if parent < 0 else parent

    def waits_for_tool(self, request: int) -> bool | None:
        calls = self.agents and self.agents.waits_for_tool
        return None if calls is None else bool(calls[request])

    def slo_of(self, request: int) -> Slo:
        return self.slos[0 if self.class_of is None else self.class_of[request]]

    @cached_property
    def turn(self) -> Ints:
        return times_seen(self.conversation)

    def block_ids(self, request: int) -> tuple[int, ...]:
        """An id is a block's chain and depth, mixed one to one so that `id % n` spreads evenly."""
        prompts = self.prompts
        chain, end = int(prompts.chain[request]), int(prompts.cacheable[request])
        ids = np.arange(end, dtype=np.uint64)
        while end > 0:
            start = min(end, int(prompts.start[chain]))
            ids[start:end] |= np.uint64(chain + 1 << 32)
            chain, end = int(prompts.parent[chain]), start
        for _ in range(2):
            ids = (ids ^ (ids >> np.uint64(32))) * _ODD & _LOW_63
        return tuple((ids ^ (ids >> np.uint64(31))).tolist())
