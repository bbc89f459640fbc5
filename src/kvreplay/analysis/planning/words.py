"""A plan's figures as text, the same in its sentences, in the terminal and on its page."""

import math

from kvreplay.analysis.planning.summary import SearchCounts


def share(fraction: float, target: float = 1.0) -> str:
    """With enough digits that it reads as none, all or `target` only if it is."""
    gap = min(abs(fraction - mark) for mark in (0, 1, target) if fraction != mark)
    digits = max(1, math.ceil(round(-math.log10(gap), 6)) - 2)
    return f"{fraction:.{digits}%}"


def price(amount: float | None) -> str:
    """To the cent, and to three significant digits at least."""
    if amount is None:
        return "n/a"
    digits = max(2, 2 - math.floor(math.log10(amount))) if amount else 2
    return f"{amount:,.{digits}f}"


def fates(search: SearchCounts) -> str:
    return (
        f"{search.deployments:,} deployment{'s' * (search.deployments != 1)} "
        f"({search.simulated:,} simulated to the end, {search.stopped_early:,} stopped early, "
        f"{search.pruned:,} ruled out by a bound, {search.dearer:,} too dear to matter)"
    )
