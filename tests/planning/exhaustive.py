"""The slow twin of `plan`: list every deployment, give each to `run`, and sort."""

from fractions import Fraction
from itertools import combinations, product
from typing import NamedTuple

import kvreplay

KINDS = ("colocated", "pd", "conditional")


class Tried(NamedTuple):
    cost: Fraction
    attainment: float
    overloaded: bool
    kind: str
    e2e_p90_ms: float | None

    def rank(self):
        return self.cost, -self.attainment, KINDS.index(self.kind), self.e2e_p90_ms


def try_everything(trace, gpus, gpu, tp, router, tier=(), decode_tp=None, price=None, **common):
    price = {name: Fraction(str(amount)) for name, amount in (price or {}).items()}
    subsets = [list(some) for n in range(len(tier) + 1) for some in combinations(tier, n)]
    tried = []
    for name, ranks, route, tiers in product(gpu, tp, router, subsets):
        layouts = [("colocated", "colocated", n, 0, ranks) for n in range(1, gpus + 1)]
        for p, d, each in product(range(1, gpus), range(1, gpus), decode_tp or [ranks]):
            layouts.append(("pd", f"{p}p{d}d", p, d, each))
            layouts.append(("conditional", f"{p}p{d}d-conditional", p, d, each))
        for kind, layout, p, d, each in layouts:
            if (used := p * ranks + d * each) > gpus:
                continue
            options = {"gpu": name, "tp": ranks, "decode_tp": each, "router": route, "tier": tiers}
            [run] = kvreplay.run(
                trace, gpus=used, layout=layout, **options, **common
            ).summary.serving
            cost = used * price.get(name, 1)
            for spec in tiers:
                cost += price.get(spec.split(":")[0], 0) * (1 if "shared" in spec else p + d)
            tried.append(Tried(cost, run.slo_attainment, run.overloaded, kind, run.e2e_ms.p90))
    return tried


def cheapest(tried, attainment, kinds=KINDS):
    good = [t for t in tried if t.kind in kinds and not t.overloaded and t.attainment >= attainment]
    return min(good, key=Tried.rank, default=None)


def frontier(tried, least_attainment, most_cost):
    steady = [t for t in tried if not t.overloaded and t.attainment >= least_attainment]
    return staircase(t for t in steady if t.cost <= most_cost)


def staircase(tried):
    points = []
    for each in sorted((t for t in tried if t.attainment > 0), key=Tried.rank):
        if not points or each.attainment > points[-1].attainment:
            points.append(each)
    return points
