"""The figures of several models, each served alone, as those of one fleet."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from msgspec import structs

from kvreplay.evaluate.run import Evaluation
from kvreplay.evaluate.summary import (
    Bounds,
    FleetFigures,
    Hits,
    Summary,
    TraceFigures,
    TraceSummary,
    Verdict,
    merit,
)
from kvreplay.experiment.fleet import Deployed, Packing
from kvreplay.experiment.traffic import Traffic
from kvreplay.words.formatting import counted, share
from kvreplay.words.notices import SavedNotice

H = TypeVar("H", bound=Hits)


def fleet_figures(
    models: Sequence[Deployed], prices: Sequence[float | None], pays_for_idle: bool = False
) -> FleetFigures:
    """Pack the models onto nodes. `prices` has each model's hourly price."""
    packing, hourly = Packing(models), None
    if None not in prices:
        hourly = sum(filter(None, prices))
        each = {
            pool.deployment.gpu.name: scenario.experiment.prices.of_replica(pool.deployment)
            / pool.deployment.gpus
            for scenario, layout in models
            for pool in scenario.experiment.pools_of(layout)
        }
        hourly += pays_for_idle * float(sum(each[gpu] * n for gpu, n in packing.idle_gpus.items()))
    return FleetFigures(
        gpus=packing.gpus.total(),
        gpus_by_kind=dict(packing.gpus),
        nodes=len(packing.nodes),
        idle_gpus=packing.idle_gpus.total(),
        price_per_hour=hourly,
    )


def whole_span_s(traffics: Iterable[Traffic]) -> float:
    """The time from the first request of any model to the last, by the trace's clock."""
    return max(
        each.trace.duration_s + (0 if each.load.sessions else sum(each.trace.around_ns) / 1e9)
        for each in traffics
    )


def common_fields(
    summaries: Mapping[str, TraceSummary], span_s: float, settings: Mapping[str, Any]
) -> dict[str, Any]:
    """The fields of a fleet's `TraceSummary`. A warning that some model lacks names its own."""
    first, *others = parts = list(summaries.values())
    everyones = [each for each in first.notices if all(each in other.notices for other in others)]
    notices = everyones + [
        SavedNotice(each.code, f"{name}: {each.message}")
        for name, part in summaries.items()
        for each in part.notices
        if each not in everyones
    ]
    counts = ("requests", "input_tokens", "output_tokens", "measured_requests")
    trace: TraceFigures = structs.replace(
        first.trace,
        duration_s=span_s,
        notes=list(dict.fromkeys(note for part in parts for note in part.trace.notes)),
        **{name: sum(getattr(part.trace, name) for part in parts) for name in counts},
    )
    return {
        "version": first.version,
        "sources": first.sources,
        "settings": {**settings, "model": ", ".join(summaries)},
        "warnings": [each.message for each in notices],
        "notices": notices,
        "trace": trace,
    }


def shared_settings(summaries: Iterable[TraceSummary]) -> dict[str, Any]:
    """The settings that are the same for every model."""
    first, *others = (each.settings for each in summaries)
    return {k: v for k, v in first.items() if all(other.get(k) == v for other in others)}


def fleet_summary(found: Mapping[str, Evaluation]) -> Summary:
    summaries = {name: each.summary for name, each in found.items()}
    parts = list(summaries.values())
    prompt_tokens = sum(each.traffic.prompt_tokens for each in found.values())
    best = [min(part.serving, key=merit) for part in parts if part.serving]
    fleet, verdict = None, None
    if len(best) == len(parts):
        deployed = [
            Deployed(each.scenario, layout)
            for each, own in zip(found.values(), best, strict=True)
            for layout in each.scenario.experiment.layouts
            if layout.name == own.layout
        ]
        fleet = fleet_figures(deployed, [each.price_per_hour for each in best])
        verdict = _verdict(found, fleet)
    bounds = {
        phase: Bounds(**_sums([getattr(part.roofline, phase) for part in parts]))
        for phase in ("prefill", "decode")
    }
    span_s = whole_span_s(each.traffic for each in found.values())
    return Summary(
        **common_fields(summaries, span_s, shared_settings(parts)),
        ceiling=_hits([part.ceiling for part in parts], prompt_tokens),
        caches=[
            _hits(alike, prompt_tokens) for alike in zip(*(p.caches for p in parts), strict=True)
        ],
        roofline=structs.replace(parts[0].roofline, **bounds, block_blur=None, pools=[]),
        serving=best,
        verdict=verdict,
        models=summaries,
        fleet=fleet,
    )


def _sums(figures: Sequence[Any]) -> dict[str, int]:
    columns = {
        name: [getattr(each, name) for each in figures] for name in figures[0].__struct_fields__
    }
    return {name: sum(each) for name, each in columns.items() if set(map(type, each)) == {int}}


def _hits(parts: Sequence[H], prompt_tokens: int) -> H:
    sums = _sums(parts)
    rate = None if parts[0].hit_rate is None else sums["hit_tokens"] / prompt_tokens
    unknown = {"prefix_hit_rate": None} if hasattr(parts[0], "prefix_hit_rate") else {}
    return structs.replace(parts[0], **sums, hit_rate=rate, **unknown)


def _verdict(found: Mapping[str, Evaluation], fleet: FleetFigures) -> Verdict:
    missing = [
        f"{name} ({'overloaded' if best.overloaded else share(best.judged_attainment)})"
        for name, each in found.items()
        for best in [min(each.summary.serving, key=merit)]
        if not each.scenario.experiment.target.meets(best.score)
    ]
    models = counted(len(found), "model")
    verdicts = [each.summary.verdict for each in found.values() if each.summary.verdict]
    outcome = (
        f"The target is missed by {', '.join(missing)}" if missing else "Each meets its target"
    )
    return Verdict(
        layout=None,
        sentence=f"{models} take {fleet.describe()} on {counted(fleet.nodes, 'node')}. {outcome}.",
        idle_slo_misses=max(each.idle_slo_misses for each in verdicts),
        accuracy=" ".join(dict.fromkeys(each.accuracy for each in verdicts)),
    )
