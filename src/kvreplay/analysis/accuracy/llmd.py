"""llm-d's scorers, as far as a router here can see what they see."""

import numpy as np

from kvreplay.arrays import Floats
from kvreplay.interfaces import Replicas, Request, Router

LLMD_ROUTERS = ("load", "estimated", "precise")
_PRECISE_WEIGHT = 3 / 2  # of the prefix against each other score, in llm-d's benchmark


class ScoringRouter(Router):
    """Adds scores from 0 to 1 for a short queue, a free KV pool and, but for `load`, the prefix.

    `precise` knows what the caches hold. `estimated` takes a prefix to be wherever it was sent.
    """

    def __init__(self, kind: str, pool_tokens: int, shared_tokens: int) -> None:
        self.kind, self.pool_tokens, self.shared_tokens = kind, pool_tokens, shared_tokens
        self.sent: dict[int, set[int]] = {}
        self.random = np.random.default_rng(0)

    def route(self, request: Request, replicas: Replicas) -> int:
        # An engine reports the requests that wait, which leaves out the one in prefill.
        waiting = replicas.prefill_tokens // request.input_tokens
        used = np.minimum(1.0, replicas.blocks * replicas.block_size / self.pool_tokens)
        scores = (1 - _spread(waiting.astype(np.float64))) + (1 - used)
        holders = self.sent.setdefault(request.conversation, set())
        if self.kind == "precise":
            scores += _PRECISE_WEIGHT * _spread(replicas.cached_tokens.astype(np.float64))
        elif self.kind == "estimated":
            scores[list(holders)] += self.shared_tokens / request.input_tokens
        chosen = int(self.random.choice(np.flatnonzero(scores == scores.max())))
        holders.add(chosen)
        return chosen


def _spread(values: Floats) -> Floats:
    """0 for the least and 1 for the greatest."""
    return (values - float(values.min())) / (float(np.ptp(values)) or 1.0)
