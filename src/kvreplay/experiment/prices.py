"""`--price`: what an hour of a GPU or of a cache tier costs."""

import math
import re
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

from kvreplay.cost.catalogue.gpu import Gpu
from kvreplay.cost.deployment import Deployment
from kvreplay.errors import MismatchError, UsageError
from kvreplay.experiment.layouts import Layout
from kvreplay.words.notices import Notice, notice

_PER_TB = re.compile(r"\s*/\s*[Tt]B$")


class Price(NamedTuple):
    amount: Fraction
    is_per_tb: bool
    pair: str  # as it was given


class Prices:
    """Prices by name, ignoring case. False if none was given."""

    def __init__(self, pairs: Iterable[str]) -> None:
        self.by_name: dict[str, Price] = {}
        for pair in pairs:
            name, _, text = (part.strip() for part in pair.rpartition("="))
            number = _PER_TB.sub("", text)
            if not name or not _is_price(number):
                raise UsageError(
                    "--price: expected NAME=PRICE with a price above 0, such as h100=2.5 or "
                    f"ssd=0.01/TB, got {pair!r}"
                )
            if name.lower() in self.by_name:
                raise UsageError(f"--price: {name} is given twice")
            self.by_name[name.lower()] = Price(Fraction(repr(float(number))), number != text, pair)

    def __bool__(self) -> bool:
        return bool(self.by_name)

    def name_of_gpu(self, given: str, gpu: Gpu) -> str:
        """The GPU's name in `--price`: the one given to `--gpu`, or else its catalogue name."""
        name = next((n.lower() for n in (given, gpu.name) if n.lower() in self.by_name), None)
        if name is None:
            raise MismatchError(f"--price: give one for each --gpu; {given} has none")
        if self.by_name[name].is_per_tb:
            raise UsageError(f"--price {name}: a GPU is priced by the hour, and a tier by the TB")
        return name

    def of_replica(self, deployment: Deployment) -> Fraction:
        """The hourly price of a replica's GPUs. Without prices, each GPU costs 1."""
        if not self:
            return Fraction(deployment.gpus)
        name = self.name_of_gpu(deployment.options.gpu, deployment.gpu)
        return deployment.gpus * self.by_name[name].amount

    def of_tier(self, name: str, size_bytes: int) -> Fraction:
        amount, is_per_tb, _ = self.by_name.get(name, (Fraction(0), False, ""))
        return amount * Fraction(size_bytes, 10**12) if is_per_tb else amount

    def pairs_for(self, deployments: Iterable[Deployment], tiers: Iterable[str]) -> list[str]:
        """The values of `--price` that apply to these deployments and tiers."""
        names = {*tiers, *(n.lower() for d in deployments for n in (d.options.gpu, d.gpu.name))}
        return [price.pair for name, price in self.by_name.items() if name in names]

    def notices(self, tiers: Iterable[str]) -> list[Notice]:
        return [notice("tier_is_free", tier=n) for n in tiers if self and n not in self.by_name]


class HourlyCost(NamedTuple):
    """The cost of one replica of each pool, with its own tiers, and of the shared tiers."""

    replicas: tuple[Fraction, ...]
    shared: Fraction

    def of(self, layout: Layout) -> Fraction:
        return layout.total(self.replicas) + self.shared


def _is_price(text: str) -> bool:
    try:
        return math.isfinite(float(text)) and 0 < float(text) < 1e18
    except ValueError:
        return False
