"""Why requests miss the SLO."""

import numpy as np

from kvreplay.arrays import Bools
from kvreplay.evaluate.figures import serving_figures
from kvreplay.evaluate.idle import IdleReplicas
from kvreplay.evaluate.judge import worst_class_share
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.scenario import Scenario
from kvreplay.experiment.target import Score
from kvreplay.experiment.traffic import Traffic
from kvreplay.search.plan.summary import Cause, Limit
from kvreplay.serving.clock import TICKS_PER_S
from kvreplay.serving.spec import Outcome
from kvreplay.words.formatting import duration, share

_WORDS: dict[Cause, tuple[str, str]] = {
    "rejected": ("request size", "exceed the model's context or a replica's KV pool"),
    "shed": ("its router", "are shed"),
    "prompt_length": ("prompt length", "would exceed the TTFT limit even on an idle replica"),
    "queue": ("queueing", "exceed the TTFT limit mostly in a queue"),
    "prefill": ("prefill speed", "exceed the TTFT limit mostly in their own prefill"),
    "transfer": ("KV transfer", "exceed the TTFT limit mostly waiting for KV to arrive"),
    "decode": ("decode speed", "exceed the TPOT limit"),
}


def limit(
    traffic: Traffic, scenario: Scenario, layout: Layout, run: Outcome, speedup: float
) -> Limit:
    """Say why requests miss the SLO in a run at `speedup` times the planned load."""
    rejected, missed = run.rejected, run.completed & ~run.met_slo
    ttft_limit_s, _ = traffic.limits_s(target := scenario.experiment.target)
    late = missed & (run.first_token - run.arrival > ttft_limit_s * TICKS_PER_S)
    idle = IdleReplicas(traffic).misses(scenario, layout)
    too_long = late & idle.ttft
    longest_part = np.argmax([run.queue, run.prefill, run.transfer], axis=0)
    by_cause: dict[Cause, Bools] = {
        "rejected": rejected,
        "prompt_length": too_long,
        "queue": late & ~too_long & (longest_part == 0),
        "prefill": late & ~too_long & (longest_part == 1),
        "transfer": late & ~too_long & (longest_part == 2),
        "decode": missed & ~late,
    }
    if run.shed.any():
        by_cause["shed"] = run.shed
    shares = {cause: float(each[run.measured].mean()) for cause, each in by_cause.items()}
    ranked = sorted((cause for cause in shares if shares[cause]), key=lambda c: -shares[c])
    if not ranked:
        return Limit(cause=None, misses=shares, sentence="No request misses the SLO.")
    figures = serving_figures(traffic, scenario, layout, run)
    # Misses that no rate changes are the limit only if they alone are too many.
    if target.meets(Score(False, worst_class_share(traffic, target, idle.any), 0.0)):
        by_load = run.measured & ~idle.any
        ranked.sort(key=lambda cause: -int((by_cause[cause] & by_load).sum()))
        if not (~run.met_slo & by_load).any():
            words = f"{share(sum(shares.values()))} of requests miss the SLO, and would at any rate"
            return Limit(cause=None, misses=shares, sentence=f"No load limits it: {words}.")
    state = [pool.describe_load() for pool in figures.pools]
    if figures.preemptions:
        state.append(f"KV memory runs out ({figures.preemptions:,} preemptions)")
    if figures.overloaded:
        state.append("the queue keeps growing")
    first, *rest = ranked
    load = "users" if traffic.grows_by_users else "rate"
    when = "" if speedup == 1 else f"at {speedup:g} times the {load}, "
    parts = [f"{share(shares[first])} of requests {_WORDS[first][1]}"]
    parts += [f"{share(shares[cause])} {_WORDS[cause][1]}" for cause in rest]
    if rest:
        parts[-1] = f"and {parts[-1]}"
    sentence = f"It is limited by {_WORDS[first][0]}: {when}{', '.join(parts)}"
    if (worst := figures.worst_window_attainment or 0.0) < figures.slo_attainment:
        window = duration(target.shown_window_s)
        sentence += f"; in the worst {window}, {share(1 - worst)} miss"
    return Limit(
        cause=first, misses=shares, sentence=f"{sentence}. At the peak, {'; '.join(state)}."
    )
