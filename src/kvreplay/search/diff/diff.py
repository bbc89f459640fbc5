"""Two summaries, figure by figure."""

from collections.abc import Callable, Iterator
from typing import Any

from kvreplay.evaluate.api import least_monthly
from kvreplay.evaluate.summary import Serving, Summary, merit
from kvreplay.search.diff.summary import Change, DiffSummary
from kvreplay.search.plan.summary import PlanSummary
from kvreplay.version import VERSION
from kvreplay.words.formatting import counted, flag, money, share, signed_share
from kvreplay.words.notices import notice, worded

Compared = Summary | PlanSummary


def diff_of(old: Compared, new: Compared, sources: list[str], command: str) -> DiffSummary:
    parts = [_parts(each, by_model=bool(old.models or new.models)) for each in (old, new)]

    def changes(
        figures: Callable[[Compared], dict[str, Any]], if_in_both: bool = False
    ) -> Iterator[Change]:
        sides = [
            {(m, n): v for m, own in side.items() for n, v in figures(own).items()}
            for side in parts
        ]
        for key in sides[0] | sides[1]:
            if if_in_both and not all(key in side for side in sides):
                continue
            before, after = (side.get(key) for side in sides)
            if before is not None or after is not None:
                yield Change(name=key[1], model=key[0], old=before, new=after)

    # A summary lacks settings that are newer than it, and those in which its models differ.
    settings = [e for e in changes(lambda own: own.settings, if_in_both=True) if e.old != e.new]
    of_all = {(each.name, repr(each.new)) for each in settings if each.model is None}
    settings = [
        each
        for each in settings
        if each.model is None
        or (each.name != "where" and (each.name, repr(each.new)) not in of_all)
    ]
    traffic, answer = list(changes(_traffic)), list(changes(_answer))
    differ = old.version != new.version
    return DiffSummary(
        version=VERSION,
        sources=sources,
        settings={},
        **worded([notice("versions_differ", old=old.version, new=new.version)] * differ),
        of="plan" if isinstance(old, PlanSummary) else "run",
        command=command,
        sentence=" ".join(
            [_answer_sentence(answer), _traffic_sentence(traffic), _settings_sentence(settings)]
        ),
        traffic=traffic,
        changed_settings=settings,
        answer=answer,
    )


def _parts(summary: Compared, by_model: bool) -> dict[str | None, Compared]:
    """The whole summary under None, and each model's under its name."""
    models = summary.plans if isinstance(summary, PlanSummary) else summary.models
    own = {str(summary.settings.get("model")): summary} if by_model else {}
    return dict([(None, summary), *(models or own).items()])


def _traffic(summary: Compared) -> dict[str, Any]:
    trace = summary.trace
    seconds = trace.duration_s / (summary.settings.get("speedup") or 1)
    return {
        "requests": trace.requests,
        "duration_s": seconds,
        "requests_per_s": trace.requests / seconds if seconds else None,
        "mean_input_tokens": trace.input_tokens / trace.requests,
        "mean_output_tokens": trace.output_tokens / trace.requests,
        "ceiling_hit_rate": summary.ceiling.hit_rate if isinstance(summary, Summary) else None,
    }


def _answer(summary: Compared) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if fleet := summary.fleet:
        found = {"deployment": fleet.describe(), "gpus": fleet.gpus, "nodes": fleet.nodes}
        found["price_per_hour"] = fleet.price_per_hour
        plans = summary.models.values() if isinstance(summary, PlanSummary) else ()
        served = summary.serving if isinstance(summary, Summary) else filter(None, plans)
        found["judged_attainment"] = min(each.judged_attainment for each in served)
    if isinstance(summary, Summary):
        if summary.serving and not summary.models:
            best = min(summary.serving, key=merit)
            found = {"deployment": f"{best.describe_gpus()}, {best.layout}", **_served(best)}
        return found | {"cache_hit_rate": summary.caches[0].hit_rate}
    if winner := summary.winner:
        found = {
            "deployment": winner.name,
            **_served(winner.serving),
            "price_per_hour": winner.price_per_hour,
        }
    found = {"deployment": "none that meets the target", **found, "gpus_range": summary.gpus_range}
    if summary.bill:
        found |= {n: getattr(summary.bill, n) for n in ("price_per_month", "following_per_month")}
    return found | {"api_per_month": least_monthly(summary.api_cost)}


def _served(serving: Serving) -> dict[str, Any]:
    names = (
        "gpus",
        "nodes",
        "judged_attainment",
        "overloaded",
        "max_load",
        "hit_rate",
        "price_per_hour",
    )
    latencies = {
        f"{time}_{statistic}_ms": getattr(getattr(serving, f"{time}_ms"), statistic)
        for time in ("ttft", "tpot")
        for statistic in ("p50", "p99")
    }
    return {name: getattr(serving, name) for name in names} | latencies


def _moved(changes: list[Change]) -> dict[str, Change]:
    return {each.name: each for each in changes if each.model is None and each.old != each.new}


def _answer_sentence(changes: list[Change]) -> str:
    moved, sentences = _moved(changes), []
    models = [e.model for e in changes if e.name == "deployment" and e.old != e.new and e.model]
    if each := moved.get("deployment"):
        sentences.append(
            f"The answer goes from {each.old or 'no deployment'} to {each.new or 'no deployment'}."
        )
    elif models:
        sentences.append(f"The deployment of {' and '.join(models)} changes.")
    elif any(each.old != each.new for each in changes):
        same = next((each.new for each in changes if each.name == "deployment"), None)
        sentences.append(f"The deployment is still {same}." if same else "The hits change.")
    for name, words, shown in (
        ("price_per_month", "A month's bill", money),
        ("judged_attainment", "At worst, the share that meets the SLO", share),
    ):
        if (each := moved.get(name)) and shown(each.old) != shown(each.new):
            sentences.append(f"{words} goes from {shown(each.old)} to {shown(each.new)}.")
    return " ".join(sentences) or "The answer is the same."


def _traffic_sentence(changes: list[Change]) -> str:
    moved = _moved(changes)
    words = {"requests_per_s": "requests a second", "mean_input_tokens": "tokens a prompt"}
    words["mean_output_tokens"] = "tokens a reply"
    parts = [
        f"{signed_share(each.new / each.old - 1)} {unit}"
        for name, unit in words.items()
        if (each := moved.get(name)) and each.old and each.new
    ]
    if parts:
        return f"The traffic has {', '.join(parts)}."
    differs = any(each.old != each.new for each in changes)
    return f"The traffic {'differs a little' if differs else 'is the same'}."


def _settings_sentence(changes: list[Change]) -> str:
    if not (flags := list(dict.fromkeys(flag(each.name) for each in changes))):
        return "No setting changed."
    return f"{counted(len(flags), 'setting')} changed: {', '.join(flags)}."
