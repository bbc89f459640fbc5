"""The compact, time-ordered form that every format is read into."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from kvreplay.arrays import Ints, Prompts, Waits, counting_runs, widened
from kvreplay.cache.hit_rule import block_limits
from kvreplay.errors import DataError
from kvreplay.plugins.facts import Tag
from kvreplay.tables.cells import plain_name
from kvreplay.words.notices import Notice

NONE = -1
DATES, RELATIVE = "dates", "relative"  # clocks: since the epoch, or from a start of its own
DEFAULT_BLOCK_SIZE = 16  # tokens: for prompts that we hash, and for KV where a trace has no ids


class BlockTree(NamedTuple):
    """Every distinct prefix of a trace, as a tree of blocks cut into chains.

    A chain is an unbranched run of blocks, and a block is (chain, depth), with depth counted from
    the start of the prompt. Chain c begins at depth `start[c]`, below block `start[c] - 1` of chain
    `parent[c]`. Where the tree forks, a chain follows the branch that most requests take, so a
    prompt crosses few chains however many turns built it.
    """

    parent: Ints  # NONE where start is 0; always less than the chain's own number
    start: Ints


class RequestColumn(NamedTuple):
    """One of the arrays in a Trace that have an element a request."""

    name: str
    stored_as: str | None = None  # in our Parquet; None where the file does not hold it as it is
    names_requests: bool = False  # its values are other requests' numbers, or NONE


PICTURE_COLUMNS = ("pictures", "picture_tokens", "pictures_start", "pictures_end")
# Whatever selects, reorders, copies or stores requests goes through this table. A new column is a
# field of Trace, a line here, and a key of the rows that read/ makes.
REQUEST_COLUMNS = (
    RequestColumn("arrival_ns", "arrival_ns"),
    RequestColumn("input_tokens", "input_length"),
    RequestColumn("output_tokens", "output_length"),
    RequestColumn("id_count"),
    RequestColumn("chain"),
    RequestColumn("conversation", "conversation"),
    RequestColumn("previous_turn", "previous_turn", names_requests=True),
    RequestColumn("think_ns", "think_ns"),
    RequestColumn("from_person", "from_person"),
    RequestColumn("waits_for_tool", "waits_for_tool"),
    RequestColumn("moved_ns"),
    RequestColumn("cut_ns"),
    RequestColumn("source_row"),
    RequestColumn("repeated_by", "reply_repeated_by", names_requests=True),
    RequestColumn("repeated_tokens", "reply_repeated_tokens"),
    RequestColumn("model", "model"),  # stored by name
    *(RequestColumn(name, name) for name in PICTURE_COLUMNS),
    RequestColumn("observed_ttft_ns", "ttft_ns"),
    RequestColumn("observed_e2e_ns", "e2e_ns"),
    RequestColumn("observed_cached_tokens", "cached_tokens"),
    RequestColumn("observed_replica", "replica"),  # stored by name
)
OBSERVED_COLUMNS = tuple(each.name for each in REQUEST_COLUMNS if each.name.startswith("observed_"))


class Start(NamedTuple):
    """When a trace's first request arrived. Traces of one clock can be put in order."""

    clock: str  # DATES, RELATIVE, or the name of one that hides its dates
    ns: int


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
    think_ns: Ints  # the least time after that reply's end; NONE where the trace does not say
    block_size: int | None  # None in a trace without ids
    format: str
    skipped: int = 0
    time_unit: str | None = None  # that the source counted in; None for dates, or several units
    notices: tuple[Notice, ...] = ()
    drawn_per_s: float | None = None  # the rate, if reading drew every conversation's start
    start: Start | None = None  # None where the arrivals are on no one clock of the source's
    explanations: tuple[str, ...] = ()  # what was detected or assumed in reading, and why
    source_row: Ints | None = None  # its place among the requests read, the skipped ones included
    # Where the trace has the replies' tokens or text: a later request whose prompt goes on with
    # this one's reply, or NONE; and with how many of its tokens.
    repeated_by: Ints | None = None
    repeated_tokens: Ints | None = None
    model: Ints | None = None  # the request's model, as an index into model_names, or NONE
    model_names: tuple[str, ...] = ()
    # Where some prompts have pictures: how many, their tokens, and the span that they are in.
    pictures: Ints | None = None
    picture_tokens: Ints | None = None
    pictures_start: Ints | None = None
    pictures_end: Ints | None = None
    # What the log saw happen, where it says; NONE for a request of which it does not.
    observed_ttft_ns: Ints | None = None
    observed_e2e_ns: Ints | None = None
    observed_cached_tokens: Ints | None = None
    observed_replica: Ints | None = None  # the prefill replica, as an index into replica_names
    replica_names: tuple[str, ...] = ()
    tags: Mapping[str, Tag] = field(default_factory=dict)  # the user's own columns, by name
    also_waits: Waits | None = None  # in nanoseconds: what requests wait for besides that turn
    # Where the trace tells a tool's wait from a person's, 1 or 0: whether the request brings a
    # person's input, and whether its reply calls a tool.
    from_person: Ints | None = None
    waits_for_tool: Ints | None = None
    # Under --max-think, what has been cut from the pauses before each request in its conversation:
    cut_ns: Ints | None = None  # if `arrival_ns` still has them whole
    moved_ns: Ints | None = None  # if it has been changed to match
    # Where its requests were picked from a log: how long that lasts before them, and after them.
    around_ns: tuple[int, int] = (0, 0)
    lead_in: int = 0  # the first requests, which only bring the caches to a steady state
    spare: int = 0  # the last ones, which only users who are ahead of the log's pace get to send

    def __len__(self) -> int:
        return len(self.arrival_ns)

    def __repr__(self) -> str:
        return f"<Trace: {len(self):,} {self.format} requests, block size {self.block_size}>"

    @property
    def duration_s(self) -> float:
        return int(self.arrival_ns[-1 - self.spare] - self.arrival_ns[self.lead_in]) / 1e9

    @property
    def has_think_times(self) -> bool:
        return self.also_waits is not None or bool(self.think_ns.max() != NONE)

    @property
    def notes(self) -> tuple[str, ...]:
        """What was assumed, in a few words, such as the time unit."""
        return tuple(str(each) for each in self.notices if each.group == "assumed")

    @property
    def doubts(self) -> list[Notice]:
        """The notices that are warnings."""
        return [each for each in self.notices if each.group != "assumed"]

    @property
    def unknowns(self) -> list[Notice]:
        """The doubts that leave its load unknown, so that no latency can be projected."""
        return [each for each in self.notices if each.group == "unknown"]

    def require_load(self, apart_from: Collection[str] = ()) -> None:
        if unknowns := [each for each in self.unknowns if each.code not in apart_from]:
            raise DataError("; and ".join(map(str, unknowns)))

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(map(str, self.doubts))

    def has_notice(self, code: str) -> bool:
        return any(each.code == code for each in self.notices)

    def noting(self, *notices: Notice) -> "Trace":
        return replace(self, notices=(*self.notices, *notices))

    @property
    def repeats_replies(self) -> bool:
        return self.repeated_by is not None and bool((self.repeated_by != NONE).any())

    def models(self) -> Tag:
        """The model that each request names, or None."""
        codes = np.zeros(len(self), np.int64) if self.model is None else self.model + 1
        return Tag(codes, (None, *self.model_names))

    def columns(self) -> dict[str, Ints]:
        """The arrays with an element a request, by name."""
        found = {column.name: getattr(self, column.name) for column in REQUEST_COLUMNS}
        return {name: array for name, array in found.items() if array is not None}

    def in_64_bits(self) -> "Trace":
        """For users, whose arithmetic on its columns must not overflow."""
        if all(each.itemsize == 8 for each in (*self.columns().values(), *self.tree)):
            return self
        columns: dict[str, Any] = {name: widened(each) for name, each in self.columns().items()}
        return replace(self, **columns, tree=BlockTree(*map(widened, self.tree)))

    def select(self, rows: Ints, new_number: Callable[[Ints, Ints], Ints]) -> "Trace":
        """These requests. A wait for one that is left out is dropped.

        `new_number` is given requests of the result, and the old numbers of those that they name.
        It returns the new numbers of those, or NONE.
        """
        changed: dict[str, Any] = {name: array[rows] for name, array in self.columns().items()}
        for name in (each.name for each in REQUEST_COLUMNS if each.names_requests):
            if name in changed:
                naming = np.flatnonzero(changed[name] != NONE)
                changed[name][naming] = new_number(naming, changed[name][naming])
        changed["think_ns"][changed["previous_turn"] == NONE] = NONE
        if waits := self.also_waits:
            first, end = (np.searchsorted(waits.request, rows + step) for step in (0, 1))
            waits = waits.where(counting_runs(first, end - first))
            request = np.repeat(np.arange(len(rows)), end - first)
            waits = waits._replace(request=request, other=new_number(request, waits.other))
            changed["also_waits"] = Waits.joined(waits.where(waits.other != NONE))
        tags = {name: Tag(tag.codes[rows], tag.values) for name, tag in self.tags.items()}
        return replace(self, **changed, tags=tags)

    def tag_columns(self, taken: Collection[str]) -> dict[str, str]:
        """The column for each tag in a table that has these others: its name, or tag_ and that."""
        names: dict[str, str] = {}
        for name in self.tags:
            column = name
            while plain_name(column) in map(plain_name, [*taken, *names.values()]):
                column = f"tag_{column}"
            names[name] = column
        return names

    def observations(self) -> dict[str, list[float | str | None]]:
        """What the log observed, by `--column` field: milliseconds, tokens and names, or None."""

        def listed(column: Ints | None, value: Callable[[int], float | str]) -> list[Any]:
            values = [] if column is None else column.tolist()
            return [None if each == NONE else value(each) for each in values]

        found = {
            "ttft_ms": listed(self.observed_ttft_ns, lambda ns: ns / 1e6),
            "e2e_ms": listed(self.observed_e2e_ns, lambda ns: ns / 1e6),
            "cached_tokens": listed(self.observed_cached_tokens, int),
            "replica": listed(self.observed_replica, self.replica_names.__getitem__),
        }
        return {name: values for name, values in found.items() if values}

    def without_observations(self) -> "Trace":
        nothing: dict[str, Any] = dict.fromkeys(OBSERVED_COLUMNS)
        return replace(self, **nothing, replica_names=())

    def with_tidy_observations(self) -> "Trace":
        """Without columns that hold no value, and with replicas numbered by first arrival."""
        arrays = self.columns()
        changed: dict[str, Any] = {
            name: None for name in OBSERVED_COLUMNS if name in arrays and arrays[name].max() == NONE
        }
        replica, names = self.observed_replica, []
        if replica is not None and "observed_replica" not in changed:
            used = list(dict.fromkeys(replica[replica != NONE].tolist()))
            names = [self.replica_names[each] for each in used]
            number = np.full(len(self.replica_names) + 1, NONE)  # the extra one is for NONE
            number[used] = np.arange(len(used))
            changed["observed_replica"] = number[replica]
        return replace(self, **changed, replica_names=tuple(names))

    def prompts(self, partial_blocks: bool = False) -> Prompts:
        """The prompts alone, as a cache sees them."""
        size = self.block_size or DEFAULT_BLOCK_SIZE
        cacheable, hittable, allocated = block_limits(self.input_tokens, size)
        if partial_blocks or self.block_size is None:
            cacheable = hittable = self.id_count
        return Prompts(*self.tree, self.chain, cacheable, hittable, allocated)

    def cacheable_blocks(self, partial_blocks: bool) -> Ints:
        """The blocks that each request leaves in a cache."""
        return self.prompts(partial_blocks).cacheable
