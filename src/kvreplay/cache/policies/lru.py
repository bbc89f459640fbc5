"""Least recently used: vLLM's block pool."""

# Compiled by mypyc.
from kvreplay.cache.policy import Policy


class Lru(Policy):
    """Every rank is equal, so the time of the last use decides."""

    def __init__(self) -> None:
        super().__init__()
        self.forgets_history = self.is_lru = True
