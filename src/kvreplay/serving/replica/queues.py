"""A replica's waiting requests. In every order, one that is put back goes first."""

# Compiled by mypyc.
from collections import deque
from heapq import heappop, heappush
from typing import Final

from mypy_extensions import i64

from kvreplay.interfaces import QueueOrder
from kvreplay.plugins import failure, number
from kvreplay.serving.replica.kv_cache_manager import KVCacheManager
from kvreplay.serving.replica.sequence import Sequence

LONGEST_SORTED: Final = 128  # SGLang falls back to FCFS for a longer queue


class Queue:
    """First come, first served."""

    def __init__(self) -> None:
        self.size: i64 = 0
        self.front: list[Sequence] = []  # reversed, so that the head is last
        self.back: list[Sequence] = []

    def add(self, sequence: Sequence, cached_tokens: i64) -> None:
        self.back.append(sequence)
        self.size += 1

    def put_back(self, sequence: Sequence) -> None:
        self.front.append(sequence)
        self.size += 1

    def head(self) -> Sequence:
        if not self.front:
            while self.back:
                self.front.append(self.back.pop())
        return self.front[-1]

    def pop(self) -> None:
        """Remove what `head` last returned."""
        self.front.pop()
        self.size -= 1

    def follows_cache(self) -> bool:
        """Whether an eviction could change the head."""
        return False


class ShortestJob(Queue):
    """The fewest prompt tokens to compute, as judged on joining. `front` is the preempted."""

    def __init__(self) -> None:
        super().__init__()
        self.heap: list[tuple[float, int, Sequence]] = []
        self.added: i64 = 0

    def priority(self, sequence: Sequence, cached_tokens: i64) -> float:
        return float(sequence.num_prompt_tokens - cached_tokens)

    def add(self, sequence: Sequence, cached_tokens: i64) -> None:
        heappush(self.heap, (self.priority(sequence, cached_tokens), self.added, sequence))
        self.added += 1
        self.size += 1

    def head(self) -> Sequence:
        return self.front[-1] if self.front else self.heap[0][2]

    def pop(self) -> None:
        if self.front:
            self.front.pop()
        else:
            heappop(self.heap)
        self.size -= 1


class PluginQueue(ShortestJob):
    def __init__(self, plugin: QueueOrder) -> None:
        super().__init__()
        self.plugin = plugin

    def priority(self, sequence: Sequence, cached_tokens: i64) -> float:
        try:
            answer = self.plugin.priority(sequence.as_request(), cached_tokens)
        except Exception as error:
            raise failure(self.plugin, sequence.request, error) from error
        return number(self.plugin, sequence.request, answer)


class LongestPrefix(Queue):
    """SGLang's `lpm`: the longest prefix in HBM now. `front` is the preempted."""

    def __init__(self, kv_cache: KVCacheManager) -> None:
        super().__init__()
        self.kv_cache = kv_cache
        self.arrived: deque[Sequence] = deque()
        self.chosen = 0

    def add(self, sequence: Sequence, cached_tokens: i64) -> None:
        self.arrived.append(sequence)
        self.size += 1

    def head(self) -> Sequence:
        if self.front:
            return self.front[-1]
        self.chosen = 0
        if self.follows_cache():
            longest: i64 = 0
            for place, sequence in enumerate(self.arrived):
                cached = self.kv_cache.hbm_hit(sequence)
                if cached > longest:
                    longest, self.chosen = cached, place
        return self.arrived[self.chosen]

    def pop(self) -> None:
        if self.front:
            self.front.pop()
        else:
            del self.arrived[self.chosen]
        self.size -= 1

    def follows_cache(self) -> bool:
        return not self.front and 1 < self.size <= LONGEST_SORTED
