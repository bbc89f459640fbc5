"""The plug-in that steers an engine's own scheduler, and what it is shown."""

from collections.abc import Iterable, Sequence
from enum import Enum
from typing import Final, Protocol

from kvreplay.plugins.interfaces import ActiveRequest, Pluggable, Request, Step


class KvAction(Enum):
    """What happens to the KV of a request that has ended."""

    KEEP = "KEEP"  # it stays cached in HBM
    SWAP = "SWAP"  # it is written to the nearest tier, and then leaves HBM
    DROP = "DROP"  # it leaves HBM at once

    def __repr__(self) -> str:
        return self.name


KEEP: Final = KvAction.KEEP
SWAP: Final = KvAction.SWAP
DROP: Final = KvAction.DROP


class ReplicaState(Protocol):
    """A replica or, under --attention-dp, one rank, as it is about to plan a step."""

    @property
    def id(self) -> int:
        """Its number in the cluster."""

    @property
    def now_s(self) -> float:
        """The time, from the first arrival."""

    @property
    def running(self) -> Sequence[ActiveRequest]:
        """The requests that can be in the step."""

    @property
    def waiting(self) -> Sequence[ActiveRequest]:
        """Those in its queue, in order of arrival."""

    @property
    def max_batch_tokens(self) -> int:
        """The engine's limit on a step's tokens."""

    @property
    def max_seqs(self) -> int:
        """Its limit on admitted requests."""

    @property
    def kv_used(self) -> int:
        """The KV blocks that requests hold."""

    @property
    def kv_capacity(self) -> int:
        """All its KV blocks."""

    @property
    def block_size(self) -> int:
        """Tokens a block."""

    def step_seconds(self, step: Step) -> float:
        """How long a step would take here, by the run's cost."""


class Scheduler(Pluggable):
    """Steers the scheduler of `--engine` on one replica. Write any of its methods."""

    def preempt(self, replica: ReplicaState) -> Iterable[Request]:
        """Running requests to take back before a step. They queue again, behind its admissions."""
        return ()

    def token_budget(self, replica: ReplicaState) -> int:
        """The most tokens in the step, from 1 to `replica.max_batch_tokens`."""
        return replica.max_batch_tokens

    def on_finish(self, request: ActiveRequest) -> KvAction:
        """For the blocks of its prompt and reply that nothing else uses or extends."""
        return KEEP
