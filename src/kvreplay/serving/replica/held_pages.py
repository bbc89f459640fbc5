"""The window and state pages of one sequence, as in vLLM's block tables."""

# Compiled by mypyc.
from mypy_extensions import i64, mypyc_attr

from kvreplay.cache.extent import Extent


@mypyc_attr(acyclic=True)
class Slot:
    """A page in each group of one kind, for the block that ends at `depth`."""

    def __init__(self, depth: i64) -> None:
        self.depth = depth
        self.named: list[Extent] = []  # by group, once they are cached


@mypyc_attr(acyclic=True)
class HeldPages:
    """Depths count blocks. Pages that are not cached are only a count, `num_state_blocks`."""

    def __init__(self, hit: i64, window_start: i64, fork: i64) -> None:
        self.window_start = window_start  # it holds the window's pages from here to `end`
        self.end = hit
        self.window: list[Slot] = []  # those of them that are cached, in order
        self.states: list[Slot] = []  # in order
        self.frees_at: i64 = 0  # no page is freed until so many of its tokens are done
        self.hit = hit
        self.fork = fork  # where its cached full attention ended, if beyond the hit; or 0
        self.named_to = hit
        self.last_state: i64 = 0  # the deepest that it has cached
        self.has_finished = False  # here, and was not preempted

    def has_named(self) -> bool:
        named: i64 = len(self.window)
        for slot in self.states:
            named += len(slot.named)
        return named > 0
