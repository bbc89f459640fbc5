"""The layouts of one design that a budget buys."""

from fractions import Fraction
from itertools import islice
from typing import NamedTuple

from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.nodes import Nodes
from kvreplay.experiment.prices import HourlyCost

A_LITTLE = Fraction(1, 10**30)  # less than any difference between two costs, or two shares


class DesignSizes(NamedTuple):
    smallest: Layout
    gpus: tuple[int, ...]  # of a replica in each pool
    hourly: HourlyCost
    most_gpus: int
    whole: Nodes | None = None  # given: only layouts that fill their nodes are bought

    def is_bought(self, layout: Layout) -> bool:
        return self.whole is None or self.whole.are_full(layout)

    def cost(self, layout: Layout) -> Fraction:
        return self.hourly.of(layout)

    @property
    def most_cost(self) -> Fraction:
        """An upper bound on the cost of any layout."""
        dearest_gpu = max(cost / n for cost, n in zip(self.hourly.replicas, self.gpus, strict=True))
        return self.most_gpus * dearest_gpu + self.hourly.shared

    def within(self, budget: Fraction) -> list[Layout]:
        """The layouts that the budget buys with no room for another replica, by prefill count."""
        gpus, left = self.gpus, budget - self.hourly.shared
        prefill_cost, decode_cost = self.hourly.replicas[0], self.hourly.replicas[-1]
        most = min(left // prefill_cost, self.most_gpus // gpus[0])
        if not self.smallest.decode:
            return list(islice(filter(self.is_bought, map(Layout, range(most, 0, -1))), 1))
        by_decode = {}
        for prefill in range(1, most + 1):
            room = (self.most_gpus - prefill * gpus[0]) // gpus[-1]
            decodes = min(room, (left - prefill * prefill_cost) // decode_cost)
            # If none of a node's worth of counts fills the nodes, none does.
            for decode in range(decodes, 0, -1)[: self.whole.node_gpus[-1] if self.whole else 1]:
                if self.is_bought(layout := self.smallest._replace(prefill=prefill, decode=decode)):
                    by_decode[decode] = layout
                    break
        return list(by_decode.values())

    def like(self, model: Layout, budget: Fraction) -> Layout | None:
        """The layout within the budget whose pools are most nearly in `model`'s proportion."""
        return min(self.within(budget), key=lambda other: unlikeness(model, other), default=None)

    def largest_like(self, model: Layout) -> Layout:
        """The layout to try when none meets the goal: as large as allowed, in this proportion."""
        return self.like(model, self.most_cost) or self.smallest


def unlikeness(one: Layout, other: Layout) -> float:
    shares = [each.decode / (each.prefill + each.decode) for each in (one, other)]
    return abs(shares[0] - shares[1])
