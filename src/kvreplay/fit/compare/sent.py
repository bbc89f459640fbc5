"""A load generator's results, joined to the trace that it sent."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from kvreplay.arrays import Ints, times_seen
from kvreplay.errors import DataError, UsageError
from kvreplay.experiment.experiment import LoadSettings
from kvreplay.experiment.sources import read_source
from kvreplay.progress import Progress
from kvreplay.tables.table import open_text
from kvreplay.trace.model import NONE, Trace
from kvreplay.trace.options import NS_PER_UNIT
from kvreplay.trace.read.formats.records import nested
from kvreplay.trace.tools.subset import take
from kvreplay.trace.tree.lineage import rescale_to_logged
from kvreplay.trace.tree.sharing import names_conversations

SESSIONS = "session_id"
# A generator makes text of the trace's lengths, which a server may cut otherwise or add to.
_MORE_TOKENS, _MORE_SHARE = 64, 0.05
_MOST_DRIFT_S = 1.0  # plus _MORE_SHARE of the time since the start


class SentRequest(NamedTuple):
    start_ns: int
    input_tokens: int
    output_tokens: int
    ttft_ns: int
    e2e_ns: int
    cached_tokens: int


class _Results(NamedTuple):
    requests: list[SentRequest | None]  # None for one that failed
    numbers: list[int]  # in the order in which they were sent
    turns: list[tuple[str, int]]  # AIPerf's: each one's session, and its place in that


def read_sent(source: str, load: LoadSettings, progress: Progress) -> Trace:
    """Read `--sent` with its own times and its session names, which AIPerf's results use."""
    reading = structs.replace(load.reading, spread_ties=False)
    trace = read_source(source, replace(load, reading=reading), progress)
    if not (trace.format.startswith("aiperf") and names_conversations(trace)):
        return trace
    reading = structs.replace(reading, keep=(*reading.keep, SESSIONS))
    return read_source(source, replace(load, reading=reading), progress)


def joined(results: Any, trace: Trace) -> Trace:
    """The trace, with what the generator observed. Its own observations, if any, go."""
    if not isinstance(results, str | os.PathLike):
        if not (isinstance(results, list) and len(results) == 1):
            raise UsageError("--sent goes with one file of results")
        return joined(results[0], trace)
    found = _in_rows(Path(results), trace)
    if failed := [row for row, each in enumerate(found) if each is None]:
        raise DataError(
            f"{results}: {len(failed):,} of its requests failed, first request {failed[0]}, "
            "so the load that the server had is not known"
        )
    start, prompt, output, ttft, e2e, cached = np.array(found).T
    _check(f"{results}: request", trace, start - start[0], prompt, output)
    if trace.repeated_tokens is not None:
        trace = replace(trace, repeated_tokens=np.where(trace.repeated_tokens, output, 0))
    if trace.block_size and (prompt != trace.input_tokens).any():
        trace = rescale_to_logged(trace, prompt)
    trace = replace(
        trace,
        arrival_ns=start - start.min(),
        input_tokens=prompt,
        output_tokens=output,
        observed_ttft_ns=ttft,
        observed_e2e_ns=e2e,
        observed_cached_tokens=cached,
        observed_replica=None,
        replica_names=(),
    )
    return take(trace, np.argsort(start, kind="stable"))


def _in_rows(path: Path, trace: Trace) -> list[SentRequest | None]:
    results = _read(path)
    if (count := len(results.requests)) != len(trace):
        raise DataError(f"{path}: it has {count:,} requests, and --sent has {len(trace):,}")
    if len(set(results.numbers)) < count:
        raise DataError(f"{path}: it has several requests with one session_num")
    if SESSIONS not in trace.tags or not results.turns:
        return [results.requests[place] for place in np.argsort(results.numbers).tolist()]
    by_turn = dict(zip(results.turns, results.requests, strict=True))
    sessions = trace.tags[SESSIONS]
    names = map(str, sessions.listed(slice(None)))
    turns = zip(names, times_seen(sessions.codes).tolist(), strict=True)
    try:
        return [by_turn[turn] for turn in turns]
    except KeyError as error:
        name, place = error.args[0]
        raise DataError(f"{path}: it lacks turn {place} of --sent's session {name!r}") from None


def _check(opening: str, trace: Trace, sent_ns: Ints, prompt: Ints, output: Ints) -> None:
    previous, tokens = trace.previous_turn, trace.input_tokens
    is_turn = (previous != NONE) & (SESSIONS in trace.tags)
    # A next turn has the real reply before it, of which a chat template may drop any part.
    excess = prompt + output - tokens - trace.output_tokens
    most = np.where(is_turn, tokens + excess[previous], tokens)
    least, slack = most - is_turn * output[previous], _MORE_TOKENS + _MORE_SHARE * prompt
    for row in np.flatnonzero((prompt < least - slack) | (prompt > most + slack)):
        raise DataError(
            f"{opening} {row} has {prompt[row]:,} prompt tokens, and {tokens[row]:,} in --sent; "
            "is that the trace that was sent?"
        )
    sent_s, due_s = sent_ns / 1e9, trace.arrival_ns / 1e9
    has_drifted = abs(sent_s - due_s) > _MOST_DRIFT_S + _MORE_SHARE * due_s
    for row in np.flatnonzero(~is_turn & has_drifted):
        raise DataError(
            f"{opening} {row} was sent at {sent_s[row]:,.1f} s, and is due at "
            f"{due_s[row]:,.1f} s in --sent; it must be sent on the trace's own schedule"
        )


def _read(path: Path) -> _Results:
    with open_text(path) as text:
        content = b"".join(text.pieces())
    try:
        if b'"session_num"' not in content:
            requests = _of_vllm(json.loads(content))
            return _Results(requests, list(range(len(requests))), [])
        records = [json.loads(line) for line in content.splitlines() if line.strip()]
        about = [each["metadata"] for each in records]
        return _Results(
            list(map(_of_aiperf, records)),
            [int(each["session_num"]) for each in about],
            [
                (str(each.get("conversation_id")), int(each.get("turn_index") or 0))
                for each in about
            ],
        )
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
