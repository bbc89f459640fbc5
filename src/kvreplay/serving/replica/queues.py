"""A replica's waiting requests. In every order, one that is put back goes first."""

# Compiled by mypyc.
from bisect import insort
from heapq import heapify, heappop, heappush
from operator import attrgetter
from typing import Any, Final

from mypy_extensions import i64

from kvreplay.plugins.answers import failure, illegal, order, whole
from kvreplay.plugins.interfaces import QueueOrder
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
            self.front, self.back = self.back, self.front
            self.front.reverse()
        return self.front[-1]

    def pop(self) -> None:
        """Remove what `head` last returned."""
        self.front.pop()
        self.size -= 1

    def head_may_change(self) -> bool:
        """With time, or with an eviction."""
        return False

    def sequences(self) -> list[Sequence]:
        return self.front + self.back

    def first_come(self, count: i64) -> list[Sequence]:
        """The next so many, from the head on; none if they are not served as they came."""
        leading = self.front[-count:]
        leading.reverse()
        return leading + self.back[: count - len(leading)]

    def remove(self, sequence: Sequence) -> None:
        (self.front if sequence in self.front else self.back).remove(sequence)
        self.size -= 1

    def clear(self) -> None:
        self.front, self.back, self.size = [], [], 0


class ShortestJob(Queue):
    """The fewest prompt tokens to compute, as judged on joining. `front` is the preempted."""

    def __init__(self) -> None:
        super().__init__()
        self.heap: list[tuple[object, int, Sequence]] = []
        self.added: i64 = 0

    def priority(self, sequence: Sequence, cached_tokens: i64) -> object:
        return int(sequence.num_prompt_tokens - cached_tokens)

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

    def sequences(self) -> list[Sequence]:
        return self.front + [entry[2] for entry in self.heap]

    def first_come(self, count: i64) -> list[Sequence]:
        return []

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.front:
            self.front.remove(sequence)
        self.heap = [entry for entry in self.heap if entry[2] is not sequence]
        heapify(self.heap)
        self.size -= 1

    def clear(self) -> None:
        super().clear()
        self.heap = []


class PluginPriority(ShortestJob):
    def __init__(self, plugin: QueueOrder) -> None:
        super().__init__()
        self.plugin = plugin

    def priority(self, sequence: Sequence, cached_tokens: i64) -> object:
        return _asked_priority(self.plugin, sequence, cached_tokens)


def _asked_priority(plugin: Any, sequence: Sequence, cached_tokens: i64) -> object:
    try:
        answer = plugin.priority(sequence.as_request(), cached_tokens)
    except Exception as error:
        raise failure(plugin, sequence.request, error) from error
    return order(plugin, sequence.request, answer)


class ChosenEachTime(Queue):
    """Its head is chosen from `back` whenever it is asked for. `front` is the preempted."""

    def __init__(self, kv_cache: KVCacheManager) -> None:
        super().__init__()
        self.kv_cache = kv_cache
        self.chosen = 0

    def choose(self) -> int:
        raise NotImplementedError

    def head(self) -> Sequence:
        if self.front:
            return self.front[-1]
        self.chosen = self.choose() if self.head_may_change() else 0
        return self.back[self.chosen]

    def pop(self) -> None:
        if self.front:
            self.front.pop()
        else:
            del self.back[self.chosen]
        self.size -= 1

    def head_may_change(self) -> bool:
        return not self.front and self.size > 1

    def first_come(self, count: i64) -> list[Sequence]:
        return []


class LongestPrefix(ChosenEachTime):
    """SGLang's `lpm`: the longest prefix in HBM now."""

    def choose(self) -> int:
        longest: i64 = 0
        chosen = 0
        for place, sequence in enumerate(self.back):
            cached = self.kv_cache.hbm_hit(sequence)
            if cached > longest:
                longest, chosen = cached, place
        return chosen

    def head_may_change(self) -> bool:
        return super().head_may_change() and self.size <= LONGEST_SORTED


class PluginPick(ChosenEachTime):
    def __init__(self, kv_cache: KVCacheManager, plugin: QueueOrder) -> None:
        super().__init__(kv_cache)
        self.plugin: Any = plugin

    def add(self, sequence: Sequence, cached_tokens: i64) -> None:
        sequence.queue_key = _asked_priority(self.plugin, sequence, cached_tokens)
        insort(self.back, sequence, key=attrgetter("queue_key"))
        self.size += 1

    def choose(self) -> int:
        waiting = tuple([sequence.as_request() for sequence in self.back])
        first = self.back[0].request
        try:
            answer = self.plugin.pick(waiting, float(self.kv_cache.block_pool.now) / 1e12)
        except Exception as error:
            raise failure(self.plugin, first, error) from error
        place = whole(answer)
        if not 0 <= place < len(waiting):
            raise illegal(self.plugin, first, answer, f"0 to {len(waiting) - 1}")
        return place


class ByPriority(Queue):
    """A queue for each priority. One is served only when those before it are empty."""

    def __init__(self, levels: list[Queue]) -> None:
        super().__init__()
        self.levels = levels

    def add(self, sequence: Sequence, cached_tokens: i64) -> None:
        self.levels[sequence.priority].add(sequence, cached_tokens)
        self.size += 1

    def put_back(self, sequence: Sequence) -> None:
        self.levels[sequence.priority].put_back(sequence)
        self.size += 1

    def head(self) -> Sequence:
        return self._first().head()

    def pop(self) -> None:
        self._first().pop()
        self.size -= 1

    def head_may_change(self) -> bool:
        return self._first().head_may_change()

    def sequences(self) -> list[Sequence]:
        return [sequence for level in self.levels for sequence in level.sequences()]

    def first_come(self, count: i64) -> list[Sequence]:
        return [sequence for level in self.levels for sequence in level.first_come(count)][:count]

    def remove(self, sequence: Sequence) -> None:
        self.levels[sequence.priority].remove(sequence)
        self.size -= 1

    def clear(self) -> None:
        self.size = 0
        for level in self.levels:
            level.clear()

    def _first(self) -> Queue:
        for level in self.levels:
            if level.size > 0:
                return level
        return self.levels[0]
