"""Which part of the model is off: the hits, an unloaded prefill, decode speed or queueing.

One fault shows in every latency, so each part is judged where the others matter least.
"""

from collections.abc import Sequence

import numpy as np

from kvreplay.arrays import Bools, Floats
from kvreplay.fit.compare.agreement import best_known_hits, best_known_load
from kvreplay.fit.compare.log import ServedLog
from kvreplay.fit.compare.service import Service
from kvreplay.fit.compare.summary import Agreements, PartCheck
from kvreplay.words.formatting import amount, given_share, latency, signed_share

TOLERANCE = 0.1
PART_NAMES = {
    "hits": "the hits",
    "prefill": "the time of an unloaded prefill",
    "decode": "decode speed",
    "queueing": "queueing",
}
_QUIETEST = 0.25  # of the requests
_CROWDED = 0.1  # other prefills, on average
_REMEDIES = {
    "hits": "Check that the log has prompts or block ids; then --reuse-replies, --kv-pool, --tier "
    "and --router; and use --warmup if the caches were warm as the log began",
    "prefill": "Check --model, --gpu, --tp, --dtype, --layout and, under PD, --link; "
    "`kvreplay calibrate` fits the rest",
    "decode": "Check --tp, --dtype, --kv-dtype and --draft-tokens; `kvreplay calibrate` fits the "
    "rest",
    "queueing": "Check --engine, --gpus, --max-batch-tokens, --max-seqs and --kv-pool, and that "
    "the log holds all of these replicas' traffic",
}


def check_parts(log: ServedLog, predicted: Service, which: Bools) -> list[PartCheck]:
    prefill, queueing = _first_token(log, predicted, which)
    return [check_hits(log, predicted, which), prefill, _decode(log, predicted, which), queueing]


def check_hits(log: ServedLog, predicted: Service, which: Bools) -> PartCheck:
    """Judge hits by the tokens left to compute: a fall from 95% hits to 90% doubles those."""
    hits = log.observed.cached_tokens, np.nan_to_num(predicted.cached_tokens)
    left = [log.trace.input_tokens - each for each in hits]
    if not (known := which & ~np.isnan(left[0] + predicted.e2e_ms)).any():
        return PartCheck(part="hits", measure="the log has no cached_tokens")
    return _judged(PartCheck(part="hits", measure="prompt tokens left to compute"), left, known)


def _first_token(log: ServedLog, predicted: Service, which: Bools) -> tuple[PartCheck, PartCheck]:
    observed, trace = log.observed, log.trace
    if not (known := which & ~np.isnan(observed.ttft_ms + predicted.ttft_ms)).any():
        lack = "the log has no ttft_ms"
        return PartCheck(part="prefill", measure=lack), PartCheck(part="queueing", measure=lack)
    replica = log.scenario.pools(log.layout)[0][1]
    seen_alone, alone = (
        1e3 * replica.alone(trace.input_tokens, hits.astype(np.int64), trace.output_tokens).ttft_s
        for hits in (best_known_hits(observed, predicted), np.nan_to_num(predicted.cached_tokens))
    )
    others = _others(observed, predicted, "prefill")
    quiet, words = _least_disturbed(others, known)
    load = best_known_load(observed, predicted)  # a request may also wait for others to finish
    quiet &= load <= np.quantile(load[quiet], _QUIETEST, method="lower")
    queueing = PartCheck(part="queueing", measure="TTFT beyond that of an unloaded prefill")
    scale = float(observed.ttft_ms[known].mean())
    if others[quiet].mean() > _CROWDED:
        waits = [observed.ttft_ms - seen_alone, predicted.ttft_ms - alone]
        crowded = PartCheck(part="prefill", measure="too few prefills ran alone")
        return crowded, _judged(queueing, waits, known, scale)
    with_observed_hits = predicted.ttft_ms + seen_alone - alone
    prefill = PartCheck(part="prefill", measure=f"TTFT with the observed hits, {words}")
    # Each side's own speed of prefill is taken out of its TTFT, which leaves the wait.
    waits = [
        ttft - idle * (ttft[quiet].sum() / idle[quiet].sum())
        for ttft, idle in ((observed.ttft_ms, seen_alone), (predicted.ttft_ms, alone))
    ]
    return (
        _judged(prefill, (observed.ttft_ms, with_observed_hits), quiet),
        _judged(queueing, waits, known, scale),
    )


def _decode(log: ServedLog, predicted: Service, which: Bools) -> PartCheck:
    tpots = log.observed.tpot_ms, predicted.tpot_ms
    if not (known := which & ~np.isnan(tpots[0] + tpots[1])).any():
        return PartCheck(part="decode", measure="no streamed reply has both ttft_ms and e2e_ms")
    quiet, words = _least_disturbed(_others(log.observed, predicted, "decode"), known)
    return _judged(PartCheck(part="decode", measure=f"TPOT, {words}"), tpots, quiet)


def _others(observed: Service, predicted: Service, phase: str) -> Floats:
    """The prefills in a request's way, on the side that has more."""
    return np.fmax(*(each.others_before_first_token(phase) for each in (observed, predicted)))


def _least_disturbed(others: Floats, known: Bools) -> tuple[Bools, str]:
    most = np.quantile(others[known], _QUIETEST, method="lower")
    words = "where other prefills got in the way least" if most else "beside no other prefill"
    return known & (others <= most), words


def _judged(
    check: PartCheck, sides: Sequence[Floats], which: Bools, scale: float | None = None
) -> PartCheck:
    """A part is off if the means differ by over `TOLERANCE` of `scale`, or of the observed."""
    observed, predicted = (max(0.0, float(side[which].mean())) for side in sides)
    return PartCheck(
        part=check.part,
        measure=check.measure,
        requests=int(which.sum()),
        observed=observed,
        predicted=predicted,
        is_off=abs(predicted - observed) > TOLERANCE * (scale or observed),
    )


def shown(check: PartCheck, value: float | None) -> str:
    return amount(value) if check.part == "hits" else latency(value)


def verdict(checks: Sequence[PartCheck], metrics: Agreements) -> str:
    """Each part feeds those after it, so the first that is off is the one to mend."""

    def names(is_off: bool | None) -> str:
        *others, last = [PART_NAMES[each.part] for each in checks if each.is_off is is_off] or [""]
        return " and ".join(filter(None, (", ".join(others), last)))

    first = next((check for check in checks if check.is_off), None)
    if first is not None:
        name = PART_NAMES[first.part]
        sentences = [
            f"The simulation is off in {names(True)}",
            f"{'It' if names(True) == name else f'Begin with {name}, where it'} predicts "
            f"{shown(first, first.predicted)} against an observed {shown(first, first.observed)} "
            f"({first.measure})",
            _REMEDIES[first.part],
        ]
    elif names(False):
        sentences = [f"The simulation is within {given_share(TOLERANCE)} in {names(False)}"]
    else:
        sentences = ["No part can be judged apart from the others"]
    error = metrics.e2e_ms.error_of_mean if metrics.e2e_ms else 0.0
    if first is None and abs(error) > TOLERANCE:
        sentences.insert(0, f"The mean end-to-end time is {signed_share(error)} off")
    if names(None):
        sentences.append(f"The log has too little to judge {names(None)}")
    return ". ".join(sentences) + "."
