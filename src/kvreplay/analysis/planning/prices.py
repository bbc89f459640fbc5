"""What a deployment costs. Sums are exact, so that equal costs tie."""

import math
from fractions import Fraction

from kvreplay.errors import UsageError, unknown_name


def parse_prices(
    pairs: tuple[str, ...], gpus: dict[str, str], tiers: list[str]
) -> dict[str, Fraction]:
    """An hour's price by tier and by `--gpu` as given. `gpus` has each one's own name."""
    meanings = {tier: [tier] for tier in tiers}
    for given, own in gpus.items():
        for name in {given.lower(), own.lower()}:
            meanings.setdefault(name, []).append(given)
    prices: dict[str, Fraction] = {}
    for pair in pairs:
        name, _, amount = (part.strip() for part in pair.rpartition("="))
        if not name or not _is_price(amount):
            raise UsageError(
                f"--price: expected NAME=PRICE with a price above 0, such as h100=2.5, got {pair!r}"
            )
        if name.lower() not in meanings:
            raise unknown_name("--gpu or --tier in --price", name, meanings)
        first, *others = meanings[name.lower()]
        if others:
            raise UsageError(f"--price {pair}: {name} could be {first} or {others[0]}")
        if first in prices:
            raise UsageError(f"--price: {name} is given twice")
        prices[first] = Fraction(repr(float(amount)))
    if prices and (unpriced := [given for given in gpus if given not in prices]):
        raise UsageError(f"--price: give one for each --gpu; {unpriced[0]} has none")
    return prices


def _is_price(text: str) -> bool:
    try:
        return math.isfinite(float(text)) and 0 < float(text) < 1e18
    except ValueError:
        return False
