"""The classes that users subclass, and what each is shown. Not compiled, so they act as usual."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from kvreplay.arrays import Ints


class CachedPrefix(NamedTuple):
    """The end of a cached prefix, which no request is using and nothing cached extends."""

    created: int  # an order, not a time: higher is later
    last_used: int  # in the same order
    last_used_s: float
    uses: int  # requests that have used it since it was cached, the first included
    request: int  # the last of them
    prompt_blocks: int  # the length of that request's cached prompt


class EvictionPolicy(ABC):
    """Decides which cached prefix loses its tail first."""

    whole_nodes = False  # True evicts all that one insert added at once, as SGLang does

    @abstractmethod
    def rank(self, prefix: CachedPrefix) -> float:
        """The lowest is evicted first; ties go to the least recently used.

        Asked when the prefix becomes evictable, not at each eviction.
        """


class Request(NamedTuple):
    """A request as it reaches a router or a queue."""

    request: int  # its row in `Result.requests`
    arrival_s: float
    input_tokens: int
    output_tokens: int  # a real scheduler does not know this
    conversation: int


class Replicas(Protocol):
    """The replicas that a request can go to, exact at this instant.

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
    def cached_tokens(self) -> "Ints":
        """The prompt tokens that would hit. A tier's count for the share of prefill they save."""

    @property
    def block_size(self) -> int:
        """Tokens a block."""

    def __len__(self) -> int: ...


@dataclass(frozen=True, slots=True)
class ReplicasView:
    """The `Replicas` that the simulator passes."""

    requests: "Ints"
    prefill_tokens: "Ints"
    blocks: "Ints"
    block_size: int
    _look_up: Callable[[], "Ints"]

    @property
    def cached_tokens(self) -> "Ints":
        return self._look_up()

    def __len__(self) -> int:
        return len(self.requests)


class Router(ABC):
    """Picks the replica that prefills each request."""

    @abstractmethod
    def route(self, request: Request, replicas: Replicas) -> int:
        """An index into `replicas`."""


class QueueOrder(ABC):
    """Orders a replica's waiting requests."""

    @abstractmethod
    def priority(self, request: Request, cached_tokens: int) -> float:
        """The lowest is admitted first; ties go to the earliest. Asked once, on joining a queue."""


class Step(NamedTuple):
    """One forward pass of one replica."""

    prefills: tuple[tuple[int, int], ...]  # (cached tokens, new tokens) of each chunk
    decodes: int  # sequences that run one token
    decode_context: int  # the sum of their contexts
    gpus: int  # the replica's; under PD the two pools can differ


class CostModel(ABC):
    """Says how long a step takes."""

    @abstractmethod
    def seconds(self, step: Step) -> float:
        """Above 0. Asked for every step, so decode steps are not skipped."""
