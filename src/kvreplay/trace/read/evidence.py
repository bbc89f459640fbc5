"""Checks what was read against the latencies and cache hits that the log observed."""

import numpy as np

from kvreplay.arrays import MISSING, Floats, Ints
from kvreplay.cache.replay import ceiling_blocks
from kvreplay.trace.model import NONE, Trace
from kvreplay.trace.options import TraceOptions
from kvreplay.trace.read.formats.native import NATIVE
from kvreplay.trace.read.formats.recording import RECORDING
from kvreplay.trace.read.rows import FileRows
from kvreplay.trace.tree.replies import assume_replies, prompts_with_replies
from kvreplay.words.formatting import format_seconds, share
from kvreplay.words.notices import notice

_FIELDS = {"ttft": "ttft_ms", "e2e": "e2e_ms"}
# Medians in seconds, of a first token and of a reply's time for each token. No server is outside
# the outer two. Hardly any is under the middle one, where seconds read as milliseconds also fall.
_LIMITS_S = {"ttft": (1e-3, 5e-3, 3600), "e2e": (1e-4, 5e-4, 600)}
_FEWEST_TO_JUDGE = 4  # requests
_FAR = 0.25  # of a prompt
_STRAYS = 0.05  # of the requests with cached tokens; SGLang counts a retracted prompt's twice


def settle_latencies(source: FileRows, options: TraceOptions) -> None:
    """Durations in no stated unit are milliseconds, or seconds if only those are possible."""
    assert source.format is not None
    # These were timed by code that we know, even if against a mock server.
    is_exact = source.format in (NATIVE, RECORDING) or "kvreplay_record" in source.unused_columns
    renamed, names = options.renamed_fields(), source.latency_columns
    keys = [
        k for k in names if not is_exact and (_FIELDS[k] in renamed or not source.format.unpack)
    ]
    medians = {key: median for key in keys if (median := _median_s(source, key)) is not None}
    open_keys = [key for key in medians if names[key] in source.assumed_units and not options.unit]
    are_seconds = any(medians[key] < _LIMITS_S[key][0] for key in open_keys)
    for key in open_keys if are_seconds else ():
        source.rows[key] = np.where(source.rows[key] == MISSING, MISSING, source.rows[key] * 1000)
        medians[key], source.assumed_units[names[key]] = 1000 * medians[key], "s"
    for key, median in medians.items():
        least, usual, most = _LIMITS_S[key]
        if not (usual if key in open_keys and not are_seconds else least) <= median <= most:
            what = "to the first token" if key == "ttft" else "for each token"
            raise source.file.error(
                f"by {names[key]}, requests take {format_seconds(median)} {what}, which is hardly "
                f"possible. Give its unit in its name, as in {key}_s, or with --time-unit; "
                f"--column {_FIELDS[key]}=none passes over it"
            )
    if len(medians) == 2:
        ttft, e2e = source.rows["ttft"], source.rows["e2e"]
        both = (ttft != MISSING) & (e2e != MISSING)
        # Two clocks can differ a little, but not for most requests.
        if 2 * (ttft > 1.1 * e2e)[both].sum() > both.sum():
            raise source.file.error(
                f"{names['ttft']} is mostly longer than {names['e2e']}, the whole request. Give "
                "each column's unit in its name, as in ttft_s, or pass over one with --column "
                "e2e_ms=none"
            )
    for name, unit in source.assumed_units.items():
        source.time_units.add(unit)
        why = "as in AIPerf" if unit == "ms" else "no server is a thousand times as fast"
        why = "from --time-unit" if options.unit else why
        source.file.log.note(notice("span_unit", column=name, unit=unit), why)


def _median_s(source: FileRows, key: str) -> float | None:
    spans_ns, tokens = source.rows[key], np.maximum(source.rows["output"], 1)
    each: Floats = (spans_ns / (tokens if key == "e2e" else 1))[spans_ns > 0] / 1e9
    return float(np.median(each)) if len(each) else None


def check_cached_tokens(source: FileRows) -> None:
    """A prompt cannot be shorter than its cached part, unless its count leaves that out."""
    rows = source.rows
    has_own_ids = rows["id_count"].any() and "logged" not in rows  # they confirm the lengths
    if "cached" not in rows or has_own_ids or source.format is NATIVE:
        return
    prompt = np.maximum(rows.get("logged", rows["input"]), 0)
    is_over = (rows["cached"] > prompt) & (prompt > 0)
    if is_over.sum() > _STRAYS * (rows["cached"] > 0).sum():
        row = int(is_over.argmax())
        raise source.file.error(
            f"{rows['cached'][row]:,} tokens are cached of a prompt of {prompt[row]:,}. If the "
            "prompt's count leaves them out, name their column with --column "
            "cache_read_tokens=NAME; --column cached_tokens=none passes over them",
            rows["place"][row],
        )


def hits_far_above_ceiling(trace: Trace, cached: Ints) -> str | None:
    """A description, if most requests hit far more than any cache could on these prompts.

    A warm cache explains only the first use of each prefix, and replies are assumed to be cached.
    """
    is_known = cached != NONE
    is_known[0] = False
    if is_known.sum() < _FEWEST_TO_JUDGE:
        return None
    size, tokens = trace.block_size or 0, trace.input_tokens
    if size:
        ceiling = size * ceiling_blocks(prompts_with_replies(assume_replies(trace)))
    else:
        ceiling = np.zeros_like(tokens)
    if 2 * (cached - ceiling - size > _FAR * tokens)[is_known].sum() <= is_known.sum():
        return None
    seen, possible = (
        share(each[is_known].sum() / tokens[is_known].sum()) for each in (cached, ceiling)
    )
    return f"{seen} of the prompt tokens were cached, where the prompts allow {possible}"
