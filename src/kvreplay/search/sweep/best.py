"""Which point of a sweep is best for each question. A trace is a question, not a choice."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from kvreplay.config.options import option_names
from kvreplay.experiment.options import ServingOptions
from kvreplay.experiment.target import Target, missed_at, rank
from kvreplay.search.sweep.grid import SweepGrid, label
from kvreplay.search.sweep.summary import Recommendation, SweepRow, short_name
from kvreplay.trace.options import TraceOptions
from kvreplay.words.formatting import amount, counted, given_share, money, share, signed_share

# With one of these in the grid, the most attainment is only the lightest load on each GPU.
_LOAD_AXES = {"speedup", "growth", "concurrency", "sessions", "rate", "gpus"}
# These say what is asked or assumed. A plan for an easier question is cheaper, and not better.
_ASKED_OF_A_PLAN = {
    *(_LOAD_AXES - {"gpus"}),
    *option_names(TraceOptions),
    *("warmup", "duration", "max_think", "follow_turns", "reuse_replies", "resample"),
    *("slo_ttft", "slo_tpot", "attainment", "window", "class_", "class_by"),
    *("spare", "headroom", "seeds", "whole_nodes", "price", "api_price"),
    *("model", "serve_as", "cost", "hit_rule", "partial_blocks", "acceptance_rate", "router_delay"),
}


class SweepAdvice(NamedTuple):
    each: list[Recommendation]
    ranked_by: str
    sentence: str


class _Best(NamedTuple):
    row: SweepRow | None
    ranked_by: str
    sentence: str


def recommendations(rows: list[SweepRow], grid: SweepGrid) -> SweepAdvice:
    is_plan, failed = grid.command == "plan", sum(row.error is not None for row in rows)
    asked = [n for n in grid.axes if is_plan and n in _ASKED_OF_A_PLAN and len(grid.axes[n]) > 1]
    questions: dict[tuple[str, str | None, str], list[SweepRow]] = {}
    for row in rows:
        if not (is_plan and row.model):
            load = label({name: row.options[name] for name in asked})
            questions.setdefault((row.trace, row.model, load), []).append(row)
    # A failed point has one row, whatever the models.
    with_models = {trace for trace, model, _ in questions if model}
    questions = {key: own for key, own in questions.items() if key[1] or key[0] not in with_models}

    def choice(row: SweepRow) -> str:
        values = label({name: value for name, value in row.options.items() if name not in asked})
        return ", ".join(filter(None, (values, "" if is_plan else row.layout)))

    found, bases, before = [], [], dict[object, SweepRow]()
    traces = [row.trace for row in rows]
    for (trace, model, load), own in questions.items():
        best, ranked_by, sentence = (_best_plan if is_plan else _best_run)(own, grid, choice)
        last = before.pop((model, load), None)
        before |= {(model, load): best} if best else {}
        bases.append(ranked_by)
        change = ""
        if best and last:
            change = f"Against {short_name(last.trace, traces)}: {_change(last, best, is_plan)}."
        found.append(
            Recommendation(
                trace=trace,
                model=model,
                question=", ".join(filter(None, (short_name(trace, traces), model, load))),
                point=best.point if best else None,
                choice=choice(best) if best else "",
                sentence=sentence,
                change=change,
            )
        )
    sentence = " ".join(
        each.sentence
        if len(found) == 1
        else f"For {each.question}: {each.sentence} {each.change}".strip()
        for each in found
    )
    tally = f" {failed:,} of {len(grid):,} points failed." if failed else ""
    return SweepAdvice(found, "; or ".join(dict.fromkeys(filter(None, bases))), sentence + tally)


def _best_plan(rows: list[SweepRow], _: SweepGrid, choice: Callable[[SweepRow], str]) -> _Best:
    if not (meeting := [row for row in rows if row.deployment]):
        why = next((row.why_none for row in rows if row.why_none), "No plan was made.")
        return _Best(None, "", why)
    is_priced = all(row.price_per_hour for row in meeting)
    best = min(
        meeting,
        key=lambda r: (r.price_per_hour if is_priced else r.gpus_used, -(r.judged_attainment or 0)),
    )
    sentence = f"{best.deployment} is enough"
    sentence += f", at {money(best.price_per_month)} a month" if best.price_per_month else ""
    sentence += f" ({choice(best)})." if choice(best) else "."
    return _Best(
        best,
        f"the {'lowest price' if is_priced else 'fewest GPUs'} at which the target is met",
        sentence,
    )


def _best_run(rows: list[SweepRow], grid: SweepGrid, choice: Callable[[SweepRow], str]) -> _Best:
    def place(row: SweepRow) -> str:
        return choice(row) or row.trace

    def target(row: SweepRow) -> Target:
        options = grid.setups[row.point % len(grid.setups)].options
        given = Target.of(
            ServingOptions.take({name: options.get(name) for name in ("window", "class_by")})
        )
        return replace(given, allowed_missed=missed_at(row.attainment_target or 1.0))

    served = [row for row in rows if row.best]
    meeting = [r for r in served if target(r).meets(r.score)]
    varies_load = any(len(grid.axes[name]) > 1 for name in _LOAD_AXES & grid.axes.keys())
    if varies_load and meeting:
        best = max(meeting, key=_value)
        unit = "the money" if best.price_per_hour else "each GPU"
        return _Best(
            best,
            f"the most output for {unit}, among those that meet the target",
            f"Of the points where {given_share(target(best).attainment)} meet the SLO, the one "
            f"that makes most of its GPUs is {place(best)}: "
            f"{amount(best.output_tokens_per_s_per_gpu)} output tokens a second for each.",
        )
    if served:
        best = min(served, key=lambda row: rank(row.score, cost=row.gpus_used or 0))
        caveat = ", though every point is overloaded" if best.overloaded else ""
        attained = share(best.judged_attainment)
        attained += f" in the worst {groups}" if (groups := target(best).groups) else ""
        lead = f"The best SLO attainment is {attained}{caveat}, at {place(best)}."
        if varies_load:
            lead = f"At no load do {given_share(target(best).attainment)} meet the SLO. {lead}"
        if alike := sum(_overlap(best, row) for row in served if row is not best):
            lead += f" Its interval overlaps that of {counted(alike, 'other point')}."
        return _Best(
            best, "the share of requests that meet the SLO at worst, with no growing queue", lead
        )
    if replayed := [row for row in rows if row.cache_hit_rate is not None]:
        best = max(replayed, key=lambda row: row.cache_hit_rate or 0)
        sentence = f"The best hit rate is {share(best.cache_hit_rate)}, at {place(best)}."
        return _Best(best, "the hit rate of one cache", sentence)
    return _Best(None, "", "No point has an SLO attainment or a hit rate.")


def _change(old: SweepRow, new: SweepRow, is_plan: bool) -> str:
    parts = []
    if is_plan and old.gpus_used and new.gpus_used:
        more = new.gpus_used - old.gpus_used
        change = f"{counted(abs(more), 'GPU')} {'more' if more > 0 else 'fewer'}"
        parts.append(change if more else "as many GPUs")
        before, after = old.price_per_month, new.price_per_month
        if before and after and (more_money := after - before):
            parts.append(f"{money(abs(more_money))} a month {'more' if more_money > 0 else 'less'}")
    for name, words in (("judged_attainment", "attainment"), ("cache_hit_rate", "hit rate")):
        if not parts and None not in (pair := (old.figure(name), new.figure(name))):
            parts.append(f"{100 * (pair[1] - pair[0]):+.1f} points of {words}")
    if old.requests and new.requests:
        parts.append(f"{signed_share(new.requests / old.requests - 1)} requests")
    parts += ["another choice"] * (old.options != new.options)
    return ", ".join(parts)


def _value(row: SweepRow) -> float:
    """Output for each GPU or, with prices, for the money."""
    gpu_price = row.price_per_hour / row.gpus_used if row.price_per_hour and row.gpus_used else 1
    return (row.output_tokens_per_s_per_gpu or 0) / gpu_price


def _overlap(one: SweepRow, other: SweepRow) -> bool:
    ours, theirs = (row.intervals.get("judged_attainment") for row in (one, other))
    return bool(ours and theirs and ours[0] <= theirs[1] and theirs[0] <= ours[1])
