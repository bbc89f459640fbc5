"""Why requests miss the SLO."""

from typing import NamedTuple

import numpy as np

from kvreplay.analysis.cluster import Cluster
from kvreplay.analysis.layouts import Layout
from kvreplay.analysis.planning.bounds import never_fits
from kvreplay.analysis.planning.space import Design
from kvreplay.analysis.planning.summary import Cause, Limit
from kvreplay.analysis.planning.words import share
from kvreplay.analysis.serving_figures import serving_figures
from kvreplay.analysis.traffic import Traffic
from kvreplay.arrays import Bools
from kvreplay.serving.clock import TICKS_PER_S
from kvreplay.serving.spec import Outcome

_WORDS: dict[Cause, tuple[str, str]] = {
    "rejected": ("request size", "pass the model's context or a replica's KV pool"),
    "prompt_length": ("prompt length", "would pass the TTFT limit even on an idle replica"),
    "queue": ("queueing", "pass the TTFT limit mostly in a queue"),
    "prefill": ("prefill speed", "pass the TTFT limit mostly in their own prefill"),
    "transfer": ("KV transfer", "pass the TTFT limit mostly waiting for KV to arrive"),
    "decode": ("decode speed", "pass the TPOT limit"),
}


class IdleMisses(NamedTuple):
    """Requests that miss on an idle replica with the ceiling's hits, each under one cause."""

    rejected: Bools
    ttft: Bools
    tpot: Bools


def idle_misses(traffic: Traffic, design: Design) -> IdleMisses:
    trace, cluster, spec = traffic.trace, design.cluster, design.spec
    serving = cluster.settings.serving
    requests = (trace.input_tokens, traffic.tokens(traffic.ceiling), trace.output_tokens)
    prefill = cluster.prefill.alone(*requests)
    decode = prefill if cluster.decode is cluster.prefill else cluster.decode.alone(*requests)
    workload = traffic.workload(serving)
    rejected = never_fits(spec.prefill, workload) | never_fits(
        spec.decode or spec.prefill, workload
    )
    ttft = ~rejected & (prefill.ttft_s > serving.slo_ttft_s)
    return IdleMisses(rejected, ttft, ~rejected & ~ttft & (decode.tpot_s > serving.slo_tpot_s))


def limit(
    traffic: Traffic, design: Design, cluster: Cluster, layout: Layout, run: Outcome, speedup: float
) -> Limit:
    """`run` is at `speedup` times the planned rate."""
    rejected = run.finish < 0
    missed = ~rejected & (run.met_slo == 0)
    late = missed & (
        run.first_token - run.arrival > cluster.settings.serving.slo_ttft_s * TICKS_PER_S
    )
    too_long = late & idle_misses(traffic, design).ttft
    longest_part = np.argmax([run.queue, run.prefill, run.transfer], axis=0)
    by_cause: dict[Cause, Bools] = {
        "rejected": rejected,
        "prompt_length": too_long,
        "queue": late & ~too_long & (longest_part == 0),
        "prefill": late & ~too_long & (longest_part == 1),
        "transfer": late & ~too_long & (longest_part == 2),
        "decode": missed & ~late,
    }
    requests = len(rejected) - traffic.warmup
    shares = {cause: traffic.total(each) / requests for cause, each in by_cause.items()}
    ranked = sorted((cause for cause in shares if shares[cause]), key=lambda c: -shares[c])
    if not ranked:
        return Limit(cause=None, misses=shares, sentence="No request misses the SLO.")
    figures = serving_figures(traffic, cluster, layout, run)
    state = [f"{pool.role} GPUs are {pool.busy:.0%} busy" for pool in figures.pools]
    if figures.preemptions:
        state.append(f"KV memory runs out ({figures.preemptions:,} preemptions)")
    if figures.overloaded:
        state.append("the queue keeps growing")
    first, *rest = ranked
    when = "" if speedup == 1 else f"at {speedup:g} times the rate, "
    sentence = f"It is limited by {_WORDS[first][0]}: {when}"
    sentence += f"{share(shares[first])} of requests {_WORDS[first][1]}"
    for cause in rest:
        sentence += f", {'and ' * (cause == rest[-1])}{share(shares[cause])} {_WORDS[cause][1]}"
    return Limit(cause=first, misses=shares, sentence=f"{sentence}. The {'; '.join(state)}.")
