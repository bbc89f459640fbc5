"""A step of decodes alone, by the token that it yields."""

from collections.abc import Callable

import numpy as np

from kvreplay.arrays import Floats
from kvreplay.cost.kv import Reach
from kvreplay.cost.work import Parts, Phase, Steps, scaled

_DRAFT = "draft layer"


class Decoding:
    """Under speculative decoding, a step is `drafted` passes of a draft layer and then one of the
    model that verifies them. Each token that the step is expected to yield is charged its share.
    """

    def __init__(
        self,
        steps: Steps,
        ranks: int,
        padded: Callable[[Floats], Floats],
        draft: Steps | None,
        drafted: int,
        acceptance_rate: float,
    ) -> None:
        """`padded` gives the sequences that a rank computes, from those that it has."""
        self.ranks, self.padded = ranks, padded
        self.tokens_per_step = sum(acceptance_rate**position for position in range(drafted + 1))
        share = 1 / self.tokens_per_step
        # What runs, under what name, the tokens of a sequence in a pass, and its passes' share.
        self._passes = [(steps, "", drafted + 1, share)]
        if draft is not None:
            self._passes.append((draft, _DRAFT, 1, drafted * share))

    def own(self, decodes: Floats) -> Parts:
        """What the busiest rank does for its own sequences, but for reading their KV."""
        busiest = self.padded(np.ceil(decodes / self.ranks))
        return [
            (label or name, scaled(phase, share))
            for steps, label, each, share in self._passes
            for name, phase in (
                *steps.own_tokens(decodes * each, busiest * each, decoding=True),
                *steps.decode_extras(decodes, each),
                *steps.sampled(decodes, each),
            )
        ]

    def pooled(self, decodes: Floats) -> Parts:
        return [
            (label or name, scaled(phase, share))
            for steps, label, each, share in self._passes
            for name, phase in steps.pooled_tokens(decodes * each, decoding=True)
        ]

    def reads(self, decodes: Floats) -> list[tuple[str, Reach, Phase]]:
        """The cost of reading one entry of KV, by kind of attention."""
        return [
            (label or kind.name, kind.reach, scaled(phase, share))
            for steps, label, each, share in self._passes
            for kind, phase in zip(
                steps.attention, steps.decode_attention(decodes, each), strict=True
            )
        ]

    def longest_s(self, decodes: Floats) -> Floats:
        """The time that each token of the longest context adds."""
        passes = (steps.longest_s(decodes, each) * share for steps, _, each, share in self._passes)
        return sum(passes, np.zeros_like(decodes))

    def overlapped_s(self, decodes: Floats) -> Floats:
        busiest = np.ceil(decodes / self.ranks)
        passes = (
            steps.overlapped_s(busiest * each, decoding=True) * share
            for steps, _, each, share in self._passes
        )
        return sum(passes, np.zeros_like(decodes))
