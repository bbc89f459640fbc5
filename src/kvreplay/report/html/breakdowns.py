"""Where a layout's hits, latency and GPU time went."""

from collections.abc import Mapping, Sequence
from itertools import cycle

from kvreplay.analysis.summary import Hits, Serving
from kvreplay.analysis.verdict import merit
from kvreplay.report.charts import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, SKY
from kvreplay.report.html import plots, words
from kvreplay.report.html.parts import Figure, Section

PHASE_COLORS = {"queue": RED, "prefill": BLUE, "transfer": ORANGE, "decode": GREEN}
BOUND_COLORS = {"compute-bound": "#5b3f9e", "memory-bound": PURPLE}
_TIER_COLORS = (BLUE, SKY, GREEN, "#8fd3bd")
_LOSSES = {
    "routing": ("on another replica", ORANGE),
    "capacity": ("evicted", RED),
    "timing": ("not yet computed", PURPLE),
    "rejected": ("request rejected", GREY),
}
_MOST_POOLS = 9


def breakdown_section(ceiling: Hits, layouts: Sequence[Serving]) -> Section:
    best = min(layouts, key=merit)
    named = {layout.layout: layout for layout in layouts}
    figures = [latency_figure(named), gpu_time_figure(_with_few_pools(layouts))]
    phases = _phases(best)
    longest = max(phases, key=lambda phase: phases[phase])
    finding = f"With {best.layout}, {longest} takes {words.share(phases[longest])} of all latency."
    if not ceiling.hit_rate or best.lost_tokens is None:
        return Section("Where does the time go?", finding, figures)
    losses = {_LOSSES[cause][0]: getattr(best.lost_tokens, cause) for cause in _LOSSES}
    finding += f" It gets {words.share(best.hit_tokens / ceiling.hit_tokens)} of the possible hits"
    if best.hit_tokens < ceiling.hit_tokens:
        finding += f"; the main cause of a miss is “{max(losses, key=lambda name: losses[name])}”"
    return Section(
        "Where do the hits and the time go?", finding + ".", [hits_figure(named), *figures]
    )


def hits_figure(layouts: Mapping[str, Serving]) -> Figure:
    """Every layout needs `lost_tokens`."""
    bars = {}
    for name, layout in layouts.items():
        tokens = {_hit_in(tier): count for tier, count in layout.hit_tokens_by_tier.items()}
        tokens |= {
            label: getattr(layout.lost_tokens, cause) for cause, (label, _) in _LOSSES.items()
        }
        bars[name] = {part: count / (sum(tokens.values()) or 1) for part, count in tokens.items()}
    tiers = dict.fromkeys(
        _hit_in(tier) for each in layouts.values() for tier in each.hit_tokens_by_tier
    )
    colors = dict(zip(tiers, cycle(_TIER_COLORS))) | dict(_LOSSES.values())
    caption = "Shares of the tokens that an endless cache would hit."
    return plots.share_bars("Where the hits went", bars, colors, caption)


def latency_figure(layouts: Mapping[str, Serving]) -> Figure:
    bars = {name: _phases(layout) for name, layout in layouts.items()}
    caption = "Shares of all end-to-end time."
    return plots.share_bars(
        "Where the latency went", bars, PHASE_COLORS | {"front end": GREY}, caption
    )


def gpu_time_figure(layouts: Sequence[Serving]) -> Figure:
    bars = {}
    for layout in layouts:
        for pool in layout.pools:
            name = layout.layout + f" {pool.role}" * (len(layout.pools) > 1)
            per_second = pool.busy / (pool.compute_bound_gpu_s + pool.memory_bound_gpu_s or 1)
            bars[name] = {
                "compute-bound": pool.compute_bound_gpu_s * per_second,
                "memory-bound": pool.memory_bound_gpu_s * per_second,
                "idle": 1 - pool.busy,
            }
    caption = "Shares of each pool's time over the whole run, by what bounds its batched steps."
    return plots.share_bars(
        "Where the GPU time went", bars, BOUND_COLORS | {"idle": "#e3e6ea"}, caption
    )


def _with_few_pools(layouts: Sequence[Serving]) -> list[Serving]:
    ranked = sorted(layouts, key=lambda layout: (len(layout.pools) > 1, merit(layout)))
    return [layout for layout in layouts if layout in ranked[: (_MOST_POOLS + 1) // 2]]


def _hit_in(tier: str) -> str:
    return "hit in " + ("HBM" if tier == "hbm" else tier)


def _phases(layout: Serving) -> dict[str, float]:
    if (shares := layout.latency_shares) is None:
        return {}
    return {name.replace("_", " "): getattr(shares, name) for name in shares.__struct_fields__}
