"""The classes that users subclass, and what each is shown. Not compiled, so they act as usual."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from enum import Enum
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Final, Literal, NamedTuple, Protocol, TypeAlias, TypedDict

from msgspec import Struct

from kvreplay.errors import UsageError
from kvreplay.plugins.loading import names_used

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from kvreplay.arrays import Bools, Ints
    from kvreplay.config.slo import Slo
    from kvreplay.plugins.facts import RequestFacts

    class _HasFacts(Protocol):
        @property
        def request(self) -> int: ...
        @property
        def conversation(self) -> int: ...
        @property
        def _facts(self) -> RequestFacts | None: ...


Order: TypeAlias = float | tuple[float, ...]  # tuples compare item by item


class Pluggable:
    """What every plug-in has."""

    shared: Any = None  # this simulation's copy of what was given as `shared=`


class _Shown(Struct, frozen=True, order=True, gc=False):
    """What a plug-in is shown. `_facts` looks up the rest of a request, when that is read."""

    def __repr__(self) -> str:
        names = (name for name in self.__struct_fields__ if name != "_facts")
        return f"{type(self).__name__}({', '.join(f'{n}={getattr(self, n)!r}' for n in names)})"


class _OfRequest(_Shown, frozen=True):
    """What can be looked up about a request. A prefix has that of the last one to use it."""

    @property
    def tags(self: "_HasFacts") -> Mapping[str, Any]:
        """Its value in each column of `--keep` and `--class-by`; None if it has none."""
        return {} if self._facts is None else self._facts.tags_of(self.request)

    @property
    def task(self: "_HasFacts") -> int:
        """Its task's number, as in `Result.tasks`."""
        return self.conversation if self._facts is None else self._facts.task_of(self.request)

    @property
    def parent(self: "_HasFacts") -> int | None:
        """The request that it follows: its agent's last, or the one that started its agent."""
        return None if self._facts is None else self._facts.parent_of(self.request)

    @property
    def waits_for_tool(self: "_HasFacts") -> bool | None:
        """Whether its reply calls a tool, so that its agent will be back. None if unknown."""
        return None if self._facts is None else self._facts.waits_for_tool(self.request)


class CachedPrefix(_OfRequest, frozen=True):
    """The end of a cached prefix, which no request is using and nothing cached extends."""

    created: int  # an order, not a time: higher is later
    last_used: int  # in the same order
    last_used_s: float
    uses: int  # requests that have used it since it was cached, the first included
    request: int  # the last of them
    prompt_blocks: int  # the length of that request's cached prompt
    _facts: "RequestFacts | None" = None
    depth_tokens: int = 0  # from the start of the prompt to its end
    tokens: int = 0  # the last of those, which were cached and used together; 0 for a checkpoint
    bytes: int = 0  # that evicting it frees
    is_checkpoint: bool = False  # a hybrid model's state or window at `depth_tokens`
    now_s: float = 0.0

    @property
    def conversation(self) -> int:
        """That of the last request to use it."""
        return self.request if self._facts is None else int(self._facts.conversation[self.request])


class EvictionPolicy(Pluggable):
    """Decides which cached prefix loses its tail first. Write `rank`, `keep_s` or both."""

    whole_nodes = False  # True evicts all that one insert added at once, as SGLang does
    rerank_s: float | None = None  # given: in each such period, the first eviction asks anew

    def rank(self, prefix: CachedPrefix) -> Order:
        """The lowest is evicted first; ties go to the least recently used.

        Asked when the prefix becomes evictable, not at each eviction.
        """
        return 0.0

    def keep_s(self, prefix: CachedPrefix) -> float:
        """For so long after its last use, it is evicted only if nothing else can be."""
        return 0.0


class Request(_OfRequest, frozen=True):
    """A request as it reaches a router or a queue."""

    request: int  # its row in `Result.requests`
    arrival_s: float
    input_tokens: int
    output_tokens: int  # a real scheduler does not know this
    conversation: int
    _facts: "RequestFacts | None" = None

    @property
    def turn(self) -> int:
        """How many requests of its conversation come before it in the trace."""
        return 0 if self._facts is None else int(self._facts.turn[self.request])

    @property
    def block_ids(self) -> tuple[int, ...]:
        """One for each full block of the prompt. Each stands for the whole prefix up to there."""
        return () if self._facts is None else self._facts.block_ids(self.request)

    @property
    def slo(self) -> "Slo":
        """Its class's limits, or else the run's: `ttft_s` and `tpot_s`."""
        if self._facts is None:
            raise AttributeError("only a request of a run has an SLO")
        return self._facts.slo_of(self.request)


class ActiveRequest(Request, frozen=True):
    """A request on a replica, with its progress at the time of asking."""

    prefill_tokens: int = 0  # that are yet to be scheduled, after a preemption too
    generated_tokens: int = 0
    last_token_s: float | None = None
    preemptions: int = 0


class Replicas(Protocol):
    """One pool's replicas, as they are now or, with `--router-delay`, as they were.

    Each quantity is a read-only array with an element a replica. Copy one to keep it.
    """

    @property
    def requests(self) -> "Ints":
        """Requests routed there and not finished."""

    @property
    def prefill_tokens(self) -> "Ints":
        """Prompt tokens that those have yet to compute."""

    @property
    def blocks(self) -> "Ints":
        """The blocks of their prompts."""

    @property
    def distinct_blocks(self) -> "Ints":
        """The same with a shared block counted once, and with this request's among them."""

    @property
    def cached_tokens(self) -> "Ints":
        """The prompt tokens that would hit. A tier's count for the share of prefill they save."""

    @property
    def cached_tokens_by_tier(self) -> "Mapping[str, Ints]":
        """For `hbm` and then each tier: the prompt tokens by which it lengthens the hit."""

    @property
    def would_evict(self) -> "Ints":
        """The cached blocks that would leave HBM to make room for this prompt."""

    @property
    def waiting(self) -> "Ints":
        """Requests in its queue."""

    @property
    def left_waiting(self) -> "Ints":
        """Those that its last step left there, which is what an engine reports."""

    @property
    def running(self) -> "Ints":
        """Requests that it has admitted."""

    @property
    def kv_used(self) -> "Ints":
        """The KV blocks that requests hold. Idle cached blocks do not count."""

    @property
    def kv_capacity(self) -> "Ints":
        """All its KV blocks."""

    @property
    def active(self) -> "Bools":
        """Whether it takes requests. This is never late."""

    @property
    def ids(self) -> "Ints":
        """Its number in the cluster, as in results, events and `set_role`."""

    @property
    def block_size(self) -> int:
        """Tokens a block."""

    @property
    def now_s(self) -> float:
        """The time, from the first arrival."""

    def cheapest(self, costs: "ArrayLike") -> int:
        """The active replica of least cost. Ties are drawn by `--seed`, so idle ones share work."""

    def about(self, request: Request) -> "Replicas":
        """The same, with `cached_tokens` and `distinct_blocks` for a request that is held."""

    def __len__(self) -> int: ...


class Decision(Enum):
    """What a router can say instead of naming a replica."""

    REJECT = "REJECT"  # shed the request
    HOLD = "HOLD"  # keep it in `Cluster.held`, until `Cluster.dispatch`

    def __repr__(self) -> str:
        return self.name


REJECT: Final = Decision.REJECT
HOLD: Final = Decision.HOLD


class Place(NamedTuple):
    """A replica, which takes what it lacks of the prefix from another's caches, over `--link`."""

    replica: int
    fetch_from: int | None = None


Route: TypeAlias = int | Place | Decision
Role: TypeAlias = Literal["colocated", "prefill", "decode", "off"]


class Event(NamedTuple):
    """Something that happened. docs/plugins.md lists the kinds, and who hears each."""

    kind: str
    now_s: float  # when it is heard
    request: Request | None = None  # None for a tick
    replica: int | None = None  # its number in the cluster
    happened_s: float = 0.0  # `--router-delay` earlier
    front_end_s: float = 0.0  # how much later the request's client gets each of its tokens


class Cluster(Protocol):
    """What `on_event` can see and, in a router, do."""

    @property
    def prefill(self) -> Replicas:
        """The prefill pool, or the colocated replicas."""

    @property
    def decode(self) -> Replicas | None:
        """None in a colocated cluster."""

    @property
    def held(self) -> Sequence[Request]:
        """The requests that the router holds, the longest held first."""

    @property
    def roles(self) -> Sequence[str]:
        """By replica number: the role that each was last given, or `failed`."""

    @property
    def now_s(self) -> float:
        """The time, from the first arrival."""

    def dispatch(self, request: Request, replica: Route) -> None:
        """Give a held request any answer that `route` could. The views show the effect at once."""

    def running(self, replica: int) -> Sequence[ActiveRequest]:
        """The requests that the replica with this number has admitted."""

    def waiting(self, replica: int) -> Sequence[ActiveRequest]:
        """Those in its queue, in order of arrival."""

    def migrate(self, request: Request | int, to: int) -> bool:
        """Move a request that waits, or one that decodes, with its KV. False for any other.

        One that decodes leaves when its step ends, and stays if the other replica has no room then.
        """

    def prefetch(self, request: Request | int, replica: int) -> int:
        """Load its prefix from that replica's tiers into HBM. Returns the tokens on their way."""

    def copy(self, request: Request | int, source: int, target: int) -> int:
        """Send its prefix from one replica's caches to another's HBM. Returns the same."""

    def set_role(self, replica: int, role: Role, startup_s: float = 0.0) -> None:
        """It finishes its requests, loses its cache, and takes up the role `startup_s` later."""


class Router(Pluggable):
    """Places requests and, through `on_event`, can run the fleet. Write any of its methods."""

    tick_s: float | None = None  # the time between `tick` events, from 0
    # What a token in the tier `host`, and one in any other tier, counts for in `cached_tokens`.
    tier_weights: tuple[float, float] | None = None

    def route(self, request: Request, replicas: Replicas) -> Route:
        """An index into `replicas`, a `Place`, `REJECT` or `HOLD`. By default, `kv-aware`'s."""
        raise NotImplementedError

    def route_decode(self, request: Request, replicas: Replicas) -> int:
        """Under PD, an index into the decode pool. By default, `kv-aware`'s."""
        raise NotImplementedError

    def on_event(self, event: Event, cluster: Cluster) -> None:
        """Called after the steps that end at an instant, and before its arrivals."""


class QueueOrder(Pluggable):
    """Orders a replica's waiting requests. Write `priority`, `pick` or both."""

    def priority(self, request: Request, cached_tokens: int) -> Order:
        """The lowest is admitted first; ties go to the earliest. Asked once, on joining a queue."""
        return 0.0

    def pick(self, waiting: Sequence[Request], now_s: float) -> int:
        """The index of the one to admit, out of two or more in order of `priority`.

        One that does not fit stays, and the question is asked again at the next step.
        """
        return 0

    def on_event(self, event: Event, cluster: Cluster) -> None:
        """Called at once. A queue can look at the cluster, and cannot change it."""


class Step(_Shown, frozen=True):
    """One forward pass of one replica."""

    prefills: tuple[tuple[int, int], ...] = ()  # (cached tokens, new tokens) of each chunk
    decodes: int = 0  # sequences that run one token
    decode_context: int = 0  # the sum of their contexts
    gpus: int = 0  # the replica's; under PD the two pools can differ


# While a `CostModel` is asked: the default cost of the replica that asks.
DEFAULT_SECONDS: ContextVar[Callable[[Step], float]] = ContextVar("default_seconds")


class CostModel(Pluggable):
    """Says how long a step takes."""

    def seconds(self, step: Step) -> float:
        """Above 0. Asked for every step, so decode steps are not skipped.

        By default it is `kvreplay.step_seconds` of the run's replica, so `super()` gives that.
        """
        if (default := DEFAULT_SECONDS.get(None)) is None:
            raise UsageError("outside a run, a step has no model or GPU: use kvreplay.step_seconds")
        if not calls_default(self):
            raise UsageError("call it as super().seconds(step), in a method of the class itself")
        return default(step)


def calls_default(cost: object) -> bool:
    """Whether a cost model's code calls `CostModel.seconds`. Its run then has the default cost."""
    return _calls_default(cost if isinstance(cost, type) else type(cost))


@lru_cache(maxsize=64)
def _calls_default(kind: type) -> bool:
    """Of its classes that have `seconds`, only the last reaches ours through `super()`."""
    own = [each for each in kind.__mro__ if each not in CostModel.__mro__]
    last = max((n for n, each in enumerate(own) if "seconds" in vars(each)), default=0)
    used = [names_used(each) for each in own]
    return any(
        "seconds" in names and ("CostModel" in names or ("super" in names and place >= last))
        for place, names in enumerate(used)
    )


class Plugins(TypedDict, total=False):
    """The instances that ran in one layout, by option."""

    router: Any
    queue: list[Any]  # one for each replica or, under --attention-dp, each rank
    cache: list[Any]  # the same
    scheduler: list[Any]  # the same
    cost: list[Any]  # one for each pool
    shared: Any  # the copy that they all saw
