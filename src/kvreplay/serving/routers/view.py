"""The `Replicas` that a user's router is shown."""

from collections.abc import Callable
from dataclasses import dataclass

from kvreplay.arrays import Ints


@dataclass(frozen=True, slots=True)
class ReplicasView:
    requests: Ints
    prefill_tokens: Ints
    blocks: Ints
    block_size: int
    _survey: Callable[[], Ints]

    @property
    def cached_tokens(self) -> Ints:
        return self._survey()

    def __len__(self) -> int:
        return len(self.requests)
