"""llm-d's scorers, as far as a router here can see what they see."""

from collections import deque

import numpy as np

from kvreplay.arrays import Floats
from kvreplay.interfaces import Replicas, Request, Router

LLMD_ROUTERS = ("load", "estimated", "precise")
_PRECISE_WEIGHT = 3 / 2  # of the prefix against each other score, in llm-d's benchmark


class ScoringRouter(Router):
    """Adds scores from 0 to 1 for a short queue, a free KV pool and, but for `load`, the prefix.

    `precise` knows what the caches hold. `estimated` takes a prefix to be wherever it was sent.
    """

    def __init__(self, kind: str, pool_tokens: int, batch_tokens: int, shared_tokens: int) -> None:
        self.kind, self.pool_tokens = kind, pool_tokens
        self.batch_tokens, self.shared_tokens = batch_tokens, shared_tokens
        self.holders: dict[int, set[int]] = {}
        self.unfinished: list[deque[Request]] = []
        self.random = np.random.default_rng(0)

    def route(self, request: Request, replicas: Replicas) -> int:
        self.unfinished = self.unfinished or [deque() for _ in range(len(replicas))]
        for sent, count in zip(self.unfinished, replicas.requests.tolist(), strict=True):
            while len(sent) > count:  # a benchmark's requests are alike, so they finish in order
                sent.popleft()
        # An engine reports as waiting only what its next step cannot take.
        backlog = np.maximum(0, replicas.prefill_tokens - self.batch_tokens)
        waiting = np.ceil(backlog / request.input_tokens)
        used = np.array([self._pool_use(sent) for sent in self.unfinished])
        scores = (1 - _spread(waiting)) + (1 - used)
        holders = self.holders.setdefault(request.conversation, set())
        if self.kind == "precise":
            scores += _PRECISE_WEIGHT * _spread(replicas.cached_tokens.astype(np.float64))
        elif self.kind == "estimated":
            scores[list(holders)] += 1  # it matches only a prompt's head, which is the shared part
        chosen = int(self.random.choice(np.flatnonzero(scores == scores.max())))
        holders.add(chosen)
        self.unfinished[chosen].append(request)
        return chosen

    def _pool_use(self, running: deque[Request]) -> float:
        """Each shared prefix once, and each request's own prompt and half its output."""
        prefixes = len({request.conversation for request in running})
        own = sum(r.input_tokens - self.shared_tokens + r.output_tokens / 2 for r in running)
        return min(1.0, (prefixes * self.shared_tokens + own) / self.pool_tokens)


def _spread(values: Floats) -> Floats:
    """0 for the least and 1 for the greatest."""
    return (values - float(values.min())) / (float(np.ptp(values)) or 1.0)
