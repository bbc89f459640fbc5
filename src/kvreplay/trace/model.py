"""The compact, time-ordered form that every format is read into."""

from dataclasses import dataclass
from typing import NamedTuple

from kvreplay.arrays import Ints

NONE = -1


class BlockTree(NamedTuple):
    """Every distinct prefix of a trace, as a tree of blocks cut into chains.

    A chain is an unbranched run of blocks, and a block is (chain, depth), with depth counted from
    the start of the prompt. Chain c begins at depth `start[c]`, below block `start[c] - 1` of chain
    `parent[c]`. Where the tree forks, a chain follows the branch that most requests take, so a
    prompt crosses few chains however many turns built it.
    """

    parent: Ints  # NONE where start is 0; always less than the chain's own number
    start: Ints


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """Requests in arrival order, one array element each. `kvreplay.read_trace` makes one."""

    arrival_ns: Ints  # from the first arrival
    input_tokens: Ints  # at least 1
    output_tokens: Ints
    id_count: Ints  # ceil or floor of input_tokens / block_size; 0 in a trace without ids
    chain: Ints  # holds the block at depth id_count - 1; NONE where id_count is 0
    tree: BlockTree
    conversation: Ints  # numbered by first arrival; a request that names none has its own
    previous_turn: Ints  # an earlier request whose reply this one waited for, or NONE
    think_ns: Ints  # from that reply's end to this arrival; NONE where the trace does not say
    block_size: int | None  # None in a trace without ids
    format: str
    skipped: int = 0
    time_unit: str | None = None  # that the source counted in; None for dates, or several units
    notes: tuple[str, ...] = ()  # what was assumed, in a few words, such as the time unit
    warnings: tuple[str, ...] = ()
    explanations: tuple[str, ...] = ()  # what was detected or assumed in reading, and why

    def __len__(self) -> int:
        return len(self.arrival_ns)

    def __repr__(self) -> str:
        return f"<Trace: {len(self):,} {self.format} requests, block size {self.block_size}>"

    @property
    def duration_s(self) -> float:
        return int(self.arrival_ns[-1]) / 1e9

    def cacheable_blocks(self, partial_blocks: bool) -> Ints:
        """The blocks that each request leaves in a cache."""
        if partial_blocks or self.block_size is None:
            return self.id_count
        return self.input_tokens // self.block_size

    def hittable_blocks(self, partial_blocks: bool) -> Ints:
        """The most blocks that each request can hit: an engine always computes the last token."""
        if partial_blocks or self.block_size is None:
            return self.id_count
        return (self.input_tokens - 1) // self.block_size
