"""Where a layout's hits, latency and GPU time went."""

from collections.abc import Mapping, Sequence
from itertools import cycle

from kvreplay.evaluate.summary import Serving, loss_causes
from kvreplay.report.charts.theme import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, SKY
from kvreplay.report.html import plots
from kvreplay.report.html.parts import Figure
from kvreplay.report.tables import store_name

PHASE_COLORS = {"queue": RED, "prefill": BLUE, "transfer": ORANGE, "decode": GREEN}
BOUND_COLORS = {"compute-bound": "#5b3f9e", "memory-bound": PURPLE}
_TIER_COLORS = (BLUE, SKY, GREEN, "#8fd3bd")
_LOSSES = {
    "routing": ("in another cache", ORANGE),
    "capacity": ("evicted", RED),
    "hit_rule": ("without a checkpoint", "#8c6d31"),
    "timing": ("not yet computed", PURPLE),
    "rejected": ("in requests not served", GREY),
}


def hits_figure(layouts: Mapping[str, Serving]) -> Figure:
    """Every layout needs `lost_tokens`."""
    losses = {cause: _LOSSES[cause] for cause in loss_causes(layouts.values())}
    bars = {}
    for name, layout in layouts.items():
        tokens = {_hit_in(tier): count for tier, count in layout.hit_tokens_by_tier.items()}
        tokens |= {
            label: getattr(layout.lost_tokens, cause) for cause, (label, _) in losses.items()
        }
        bars[name] = {part: count / (sum(tokens.values()) or 1) for part, count in tokens.items()}
    tiers = dict.fromkeys(
        _hit_in(tier) for each in layouts.values() for tier in each.hit_tokens_by_tier
    )
    colors = dict(zip(tiers, cycle(_TIER_COLORS))) | dict(losses.values())
    caption = "Shares of the tokens that an endless cache would hit."
    return plots.share_bars("Where the hits went", bars, colors, caption)


def latency_figure(layouts: Mapping[str, Serving]) -> Figure:
    bars = {name: layout.phase_shares() for name, layout in layouts.items()}
    caption = "Shares of all end-to-end time."
    return plots.share_bars(
        "Where the latency went", bars, PHASE_COLORS | {"front end": GREY}, caption
    )


def gpu_time_figure(layouts: Sequence[Serving]) -> Figure:
    bars = {}
    for layout in layouts:
        for pool in layout.pools:
            name = f"{layout.layout} {pool.role}" if len(layout.pools) > 1 else layout.layout
            per_second = pool.busy / (pool.compute_bound_gpu_s + pool.memory_bound_gpu_s or 1)
            bars[name] = {
                "compute-bound": pool.compute_bound_gpu_s * per_second,
                "memory-bound": pool.memory_bound_gpu_s * per_second,
                "idle": 1 - pool.busy,
            }
    caption = "Shares of each pool's time, by what bounds its batched steps."
    return plots.share_bars(
        "Where the GPU time went", bars, BOUND_COLORS | {"idle": "#e3e6ea"}, caption
    )


def _hit_in(tier: str) -> str:
    return f"hit in {store_name(tier)}"
