"""Logs of gateways, tracing tools and load generators, with a record for each call."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from kvreplay.trace.read.formats.calls import Calls
from kvreplay.trace.read.formats.format import Format
from kvreplay.trace.read.formats.records import (
    Record,
    embedded_json,
    given,
    member,
    nested,
    objects_in,
)
from kvreplay.trace.read.formats.responses import read_reply
from kvreplay.trace.read.formats.unpacking import FAILED, NOT_GENERATION, OWN_NAMES, Unpacking
from kvreplay.trace.read.formats.usage import as_count, count_columns


def _bedrock_usage(entry: Record) -> Record:
    """Older records have the cache's counts only in the reply's body."""
    usage = embedded_json(read_reply(nested(entry, "output.outputBodyJson")).usage)
    sides = map(embedded_json, (usage, nested(entry, "input"), nested(entry, "output")))
    pairs = (pair for side in sides if isinstance(side, dict) for pair in side.items())
    return {name: count for name, count in pairs if not name.endswith("BodyJson")}


def _bedrock_left_out(entry: Record) -> str | None:
    if member(entry, "errorCode"):
        return FAILED
    is_embedding = "embed" in str(member(entry, "modelId")).lower()
    return NOT_GENERATION if is_embedding else None


BEDROCK = Format(
    "bedrock",
    marks=(("schemaType", "modelId", "operation"), ("modelId", "input.inputTokenCount")),
    names=OWN_NAMES,
    global_ids=True,
    unpack=Calls(
        usage=_bedrock_usage,
        why_left_out=_bedrock_left_out,
        start="timestamp",
        key="requestId",
        request="input.inputBodyJson",
        fields="model=modelId e2e_ms=output.outputBodyJson.metrics.latencyMs",
    ),
)

# What each of Langfuse's usage buckets counts, by the first of these words that its name has.
_BUCKETS = (
    ("details.", None),
    ("total", "total"),
    ("creation", "cacheWrite"),
    ("write", "cacheWrite"),
    ("cache", "cacheRead"),
    ("reasoning", "thoughts"),
    ("input", "input"),
    ("prompt", "input"),
    ("output", "output"),
    ("completion", "output"),
)


def _langfuse_usage(entry: Record) -> Any:
    """Langfuse's buckets, such as `input_audio`, do not overlap, and it sums them by name."""
    details = embedded_json(nested(entry, "usageDetails"))
    if not (details and isinstance(details, dict)):
        sums = given(input=nested(entry, "inputUsage"), output=nested(entry, "outputUsage"))
        return nested(entry, "usage") or sums or count_columns(entry)
    usage: Counter[str] = Counter()
    for name, count in details.items():
        if not isinstance(count := as_count(count or 0), int):
            raise ValueError(f"usageDetails has {name[:40]!r}, which is no whole number")
        usage[next((to for word, to in _BUCKETS if word in name.lower()), name) or ""] += count
    return dict(usage)


def _observations(record: Record, _file: object) -> list[Record]:
    if member(record, "observations") is None:
        return [record]
    session = given(sessionId=nested(record, "trace.sessionId", "sessionId"))
    return [session | each for each in objects_in(record, "observations")]


LANGFUSE = Format(
    "langfuse",
    marks=(
        *(("traceId", "startTime", "type", name) for name in ("usageDetails", "level", "usage")),
        ("observations.traceId",),
    ),
    names=OWN_NAMES,
    global_ids=True,
    unpack=Calls(
        usage=_langfuse_usage,
        entries=_observations,
        is_call=lambda entry: str(member(entry, "type")).upper() == "GENERATION",
        why_left_out=lambda entry: FAILED if member(entry, "level") == "ERROR" else None,
        start="startTime",
        first_token="completionStartTime",
        end="endTime",
        session="sessionId traceId",
        key="id",
        request="input",
        reply="output",
        fields="model=model model=providedModelName",
    ),
)

# LMCache's and production-stack's benchmark.
MULTI_ROUND_QA = Format(
    "multi-round-qa",
    marks=(("launch_time", "generation_tokens", "question_id"),),
    names=OWN_NAMES,
    time_unit="s",
    unpack=Calls(
        usage=lambda entry: given(
            input=nested(entry, "prompt_tokens"), output=nested(entry, "generation_tokens")
        ),
        start="launch_time",
        end="finish_time",
        session="user_id",
        fields="ttft_s=ttft",
    ),
)


def _blis_entries(record: Record, _file: object) -> list[Record]:
    """A time or a count of 0 was not recorded. An observed trace sends by another clock."""
    unset = ("first_chunk_time_us", "last_chunk_time_us", "think_time_us")
    entry = record | {name: as_count(member(record, name)) or None for name in unset}
    if nested(entry, "prefix_group"):
        return [entry]
    has_prefix = as_count(nested(entry, "prefix_length"))
    if has_prefix and not as_count(nested(entry, "server_input_tokens")):
        raise ValueError("it has a prefix_length, and no prefix_group")
    return [entry | {"prefix_length": 0}]


def _blis_usage(entry: Record) -> Record:
    """The server's count has the prefix in it."""
    served = not nested(entry, "prefix_group") and as_count(nested(entry, "server_input_tokens"))
    own = nested(entry, "input_tokens")
    return given(input=served or own, output=nested(entry, "output_tokens"))


def _aibrix_entries(record: Record, file: Unpacking) -> Iterator[Record]:
    for request in objects_in(record, "requests"):
        file.refuse_others(request, "len|tokens", ("prompt_length", "output_length"))
        yield record | request


# inference-sim's traces. The prompt is prefix_length + input_tokens.
BLIS = Format(
    "blis",
    marks=(("arrival_time_us", "prefix_group", "round_index"),),
    names=OWN_NAMES | {"timestamp": ("arrival_time_us",), "delay": ("think_time_us",)},
    prompts=None,
    unpack=Calls(
        usage=_blis_usage,
        needs="input_tokens prefix_length",
        entries=_blis_entries,
        why_left_out=lambda entry: FAILED if member(entry, "status") == "error" else None,
        start="send_time_us",
        first_token="first_chunk_time_us",
        end="last_chunk_time_us",
        unit_ns=1000,
        session="session_id",
        fields="arrival_time_us=arrival_time_us think_time_us=think_time_us model=model "
        "prefix_length=prefix_length prefix_group=prefix_group lora=adapter request_id=request_id",
    ),
)

# AIBrix's workloads. Its client puts a session's history before each prompt.
AIBRIX = Format(
    "aibrix",
    marks=(("timestamp", "requests.prompt"),),
    names=OWN_NAMES,
    time_unit="ms",
    prompts="new",
    unpack=Calls(
        usage=lambda entry: given(
            input=member(entry, "prompt_length"), output=member(entry, "output_length")
        ),
        entries=_aibrix_entries,
        start="timestamp",
        session="session_id",
        request="prompt",
        fields="model=model",
    ),
)
