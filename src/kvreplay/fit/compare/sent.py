"""A load generator's results, joined to the trace that it sent."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kvreplay.errors import DataError, UsageError
from kvreplay.tables.table import open_text
from kvreplay.trace.model import NONE, Trace
from kvreplay.trace.options import NS_PER_UNIT
from kvreplay.trace.read.formats.records import nested

# A generator makes text of the trace's lengths, which a server may cut otherwise or add to.
_MORE_TOKENS, _MORE_SHARE = 64, 0.05
_MOST_DRIFT_S = 1.0  # and that share of the time since the start


class SentRequest(NamedTuple):
    start_ns: int
    input_tokens: int
    output_tokens: int
    ttft_ns: int
    e2e_ns: int
    cached_tokens: int


def joined(results: Any, trace: Trace) -> Trace:
    """The trace, with what the generator observed. Its own observations, if any, go."""
    if not isinstance(results, str | os.PathLike):
        if not (isinstance(results, list) and len(results) == 1):
            raise UsageError("--sent goes with one file of results")
        return joined(results[0], trace)
    found = _read(Path(results))
    if (count := len(found)) != len(trace) or found.keys() != set(range(count)):
        raise DataError(f"{results}: it has {count:,} requests, and --sent has {len(trace):,}")
    if failed := [number for number, each in found.items() if each is None]:
        raise DataError(
            f"{results}: {len(failed):,} of its requests failed, first request {min(failed)}, "
            "so the load that the server had is not known"
        )
    start, prompt, output, ttft, e2e, cached = np.array([found[n] for n in range(count)]).T
    sent_s, due_s = (start - start[0]) / 1e9, trace.arrival_ns / 1e9
    for row in np.flatnonzero(
        abs(prompt - trace.input_tokens) > _MORE_TOKENS + _MORE_SHARE * prompt
    ):
        raise DataError(
            f"{results}: request {row} has {prompt[row]:,} prompt tokens, and "
            f"{trace.input_tokens[row]:,} in --sent; is that the trace that was sent?"
        )
    for row in np.flatnonzero(abs(sent_s - due_s) > _MOST_DRIFT_S + _MORE_SHARE * due_s):
        raise DataError(
            f"{results}: request {row} was sent at {sent_s[row]:,.1f} s, and is due at "
            f"{due_s[row]:,.1f} s in --sent; it must be sent on the trace's own schedule"
        )
    if trace.repeats_replies and (output != trace.output_tokens).any():
        raise DataError(f"{results}: its replies differ from those that --sent's turns repeat")
    return replace(
        trace,
        output_tokens=output,
        observed_ttft_ns=ttft if ttft.max() > NONE else None,
        observed_e2e_ns=e2e,
        observed_cached_tokens=cached if cached.max() > NONE else None,
        observed_replica=None,
        replica_names=(),
    )


def _read(path: Path) -> dict[int, SentRequest | None]:
    """By their rows in the trace; None for one that failed."""
    with open_text(path) as text:
        content = b"".join(text.pieces())
    try:
        if b'"session_num"' in content:
            records = [json.loads(line) for line in content.splitlines() if line.strip()]
            numbers = [each["metadata"]["session_num"] for each in records]
            if len(set(numbers)) < len(numbers):
                raise DataError(f"{path}: it has several requests with one session_num")
            return dict(zip(numbers, map(_of_aiperf, records), strict=True))
        return dict(enumerate(_of_vllm(json.loads(content))))
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        raise DataError(
            f"{path}: with --sent, expected AIPerf's profile_export.jsonl, or what "
            "`vllm bench serve --save-result --save-detailed` saves"
        ) from None


def _of_aiperf(record: dict[str, Any]) -> SentRequest | None:
    if record.get("error"):
        return None
    metrics = record["metrics"]

    def count(*names: str) -> Any:
        return nested(metrics, *(f"{name}.value" for name in names))

    def nanoseconds(name: str) -> int:
        own = metrics.get(name)
        return NONE if own is None else round(own["value"] * NS_PER_UNIT[own["unit"]])

    cached = count("usage_prompt_cache_read_tokens")
    return SentRequest(
        int(record["metadata"]["request_start_ns"]),
        int(count("usage_prompt_tokens", "input_sequence_length")),
        int(count("usage_completion_tokens", "output_sequence_length")),
        nanoseconds("time_to_first_token"),
        nanoseconds("request_latency"),
        NONE if cached is None else int(cached),
    )


def _of_vllm(result: dict[str, Any]) -> list[SentRequest | None]:
    names = ("errors", "start_times", "input_lens", "output_lens", "ttfts", "latencies")
    return [
        None
        if error
        else SentRequest(
            round(start * 1e9), int(n), int(m), round(ttft * 1e9), round(e2e * 1e9), NONE
        )
        for error, start, n, m, ttft, e2e in zip(*(result[name] for name in names), strict=True)
    ]
