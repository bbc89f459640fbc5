"""The providers' ways of counting tokens. Every format, and the recorder, counts through here.

They differ in two things. Anthropic and Bedrock leave the cache's reads and writes out of the input
count, and Gemini and xAI leave reasoning out of the output count. Gateways then copy the numbers
under each other's names, so the counts themselves are better evidence than the names.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from kvreplay.tables.cells import is_null, shown
from kvreplay.trace.read.formats.records import Record, embedded_json, member, plain_key

# An input count of one of these names has the cached tokens in it, whatever stands beside it.
WHOLE_INPUT = ("prompt_tokens", "promptTokenCount", "prompt_eval_count")
# Some libraries mean a part of the input by these, and some gateways what is beside it.
EITHER_WAY = ("cachereadtokens", "cachewritetokens", "cachecreationtokens")
# By field, best first. A dot goes into an object.
USAGE_NAMES = {
    "input_length": (*WHOLE_INPUT, "input_tokens", "inputTokenCount"),
    "output_length": (
        *("completion_tokens", "output_tokens", "outputTokenCount", "candidatesTokenCount"),
        "eval_count",
    ),
    "cached_tokens": (
        *("prompt_tokens_details.cached_tokens", "input_tokens_details.cached_tokens"),
        *("input_token_details.cache_read", "inputTokenDetails.cacheReadTokens"),
        *("prompt_details.cache_read", "prompt_cache_hit_tokens", "cached_tokens"),
        *("cached_input_tokens", "cachedContentTokenCount", "cachedContentTokens"),
        *("num_cached_tokens", "cache_hit_tokens"),
    ),
    "cache_read_tokens": (
        *("cache_read_input_tokens", "cacheReadInputTokenCount", "cache_read_tokens"),
        *("cache_read.input_tokens", "custom.cache_read_input_tokens"),
    ),
    "cache_write_tokens": (
        *("cache_creation_input_tokens", "cache_write_input_tokens", "cacheWriteInputTokenCount"),
        *("cache_creation_tokens", "cache_write_tokens", "cache_creation.input_tokens"),
        *("cache_write.input_tokens", "custom.cache_creation_input_tokens"),
    ),
    "reasoning_tokens": (
        *("completion_tokens_details.reasoning_tokens", "output_tokens_details.reasoning_tokens"),
        *("completion_details.reasoning", "reasoning_tokens", "reasoning_output_tokens"),
    ),
    "thought_tokens": ("thoughtsTokenCount", "thoughts_tokens", "thought_tokens"),
    "total_tokens": ("total_tokens", "totalTokenCount"),
}
# Words that name a count only in an object of counts.
_SHORT_NAMES = {
    "input_length": ("input",),
    "output_length": ("output", "completion"),
    "cached_tokens": ("cached",),
    "cache_read_tokens": ("cacheRead",),
    "cache_write_tokens": ("cacheWrite",),
    "reasoning_tokens": ("reasoning",),
    "thought_tokens": ("thoughts",),
    "total_tokens": ("total",),
    "tool_prompt": ("toolUsePromptTokenCount", "tool"),  # Gemini's, beside its input count
}
_FIELD_OF = {
    plain_key(name): (field, rank)
    for field, short in _SHORT_NAMES.items()
    for rank, name in enumerate((*USAGE_NAMES.get(field, ()), *short))
}
_LIKE_A_COUNT = re.compile(r"token|cache|input|output|prompt|completion|reason|thought|think")
_HARMLESS = re.compile(r"\.|miss|max|limit|budget|cost|price|time|duration|ms$|persec|1h|5m|audio")


class Counts(NamedTuple):
    """Token counts as a log gives them: integers or arrays. A count that it lacks is 0."""

    input_length: Any = 0
    output_length: Any = 0
    cached_tokens: Any = 0  # part of input_length, unless the total says otherwise
    cache_read_tokens: Any = 0
    cache_write_tokens: Any = 0
    reasoning_tokens: Any = 0  # part of output_length, unless the counts say otherwise
    thought_tokens: Any = 0  # not part of it
    total_tokens: Any = 0
    cache_inside: Any = False  # by its names, input_length has the reads and writes in it


class Whole(NamedTuple):
    prompt: Any
    output: Any
    unexplained: Any  # what the total has beyond those two
    # Tokens that were taken as counted already, and whether these counts prove that they are not.
    # One such request shows how its provider counts all the others.
    cache_left: Any
    cache_is_beside: Any
    reasoning_left: Any
    reasoning_is_beside: Any


def whole_counts(counts: Counts) -> Whole:
    """The whole prompt and output. It has no branches, so it serves one request or a column."""
    prompt, output, total = counts.input_length, counts.output_length, counts.total_tokens
    apart = counts.cache_read_tokens + counts.cache_write_tokens
    cache = apart + counts.cached_tokens * (counts.cache_read_tokens == 0)
    reasoning = counts.reasoning_tokens + counts.thought_tokens * (counts.reasoning_tokens == 0)
    gap = (total - prompt - output) * (total > 0)

    cache_is_beside = (apart > 0) & (cache > prompt)
    total_has_cache = (gap > 0) & (gap != reasoning) & ((gap == cache) | (gap == cache + reasoning))
    by_name = (total == 0) & (apart > 0) & (counts.cache_inside == 0)
    adds_cache = cache_is_beside | total_has_cache | by_name
    gap = gap - cache * total_has_cache

    reasoning_is_beside = reasoning > output
    by_name = (total == 0) & (counts.thought_tokens > 0)
    total_has_reasoning = (gap > 0) & (gap == reasoning)
    adds_reasoning = reasoning_is_beside | total_has_reasoning | by_name
    return Whole(
        prompt=prompt + cache * adds_cache,
        output=output + reasoning * adds_reasoning,
        unexplained=gap - reasoning * total_has_reasoning,
        cache_left=cache * (adds_cache == 0) * (apart > 0),
        cache_is_beside=cache_is_beside,
        reasoning_left=reasoning * (adds_reasoning == 0),
        reasoning_is_beside=reasoning_is_beside,
    )


class Usage(NamedTuple):
    """One request's counts: None where the log has none, and unchanged if not a count."""

    prompt: Any
    output: Any
    cached: Any
    reasoning: Any


def read_usage(usage: Any) -> Usage:
    fields = _named(usage)[0]
    whole = _whole_of(fields)
    prompt, output = fields.get("input_length"), fields.get("output_length")
    return Usage(
        whole.prompt if isinstance(prompt, int) else prompt,
        whole.output if isinstance(output, int) else output,
        fields.get("cache_read_tokens")
        or fields.get("cached_tokens", fields.get("cache_read_tokens")),
        fields.get("reasoning_tokens", fields.get("thought_tokens")),
    )


def usage_fields(usage: Any, model: Any = None) -> Record:
    """An object of counts as the fields of `Counts`, unchecked. Those that it lacks are absent."""
    fields, unknown = _named(usage)
    if unknown and "total_tokens" not in fields:
        raise ValueError(
            f"its usage has {shown(unknown[0])}, which may change the lengths and is not read; "
            "name them with --format custom --column input_length=PATH --column output_length=PATH"
        )
    # Gemini's OpenAI-compatible API shows its thoughts only in the total.
    counts_thoughts = "reasoning_tokens" in fields or "thought_tokens" in fields
    if "gemini" in str(model).lower() and not counts_thoughts:
        fields["thought_tokens"] = max(_whole_of(fields).unexplained, 0)
    return fields


def _whole_of(fields: Record) -> Whole:
    """`whole_counts` of the fields that are integers."""
    return whole_counts(Counts(**{k: v for k, v in fields.items() if isinstance(v, int)}))


def count_columns(record: Record) -> Record:
    """Those of a record's own fields that are counts, as an object of counts."""
    return {name: value for name, value in record.items() if plain_key(name) in _LONG_NAMES}


_LONG_NAMES = {plain_key(name) for names in USAGE_NAMES.values() for name in names}
_WHOLE_INPUT = {plain_key(name) for name in WHOLE_INPUT}


def _named(usage: Any) -> tuple[Record, list[str]]:
    """A usage object's counts by field, and its unknown names that look like counts."""
    found: dict[str, tuple[int, str, Any]] = {}
    unknown = []
    for name, value in _leaves(embedded_json(usage)):
        key, value = plain_key(name), as_count(value)
        if key in _FIELD_OF:
            field, rank = _FIELD_OF[key]
            if field not in found or rank < found[field][0]:
                found[field] = rank, key, value
        elif (
            type(value) is int and value and _LIKE_A_COUNT.search(key) and not _HARMLESS.search(key)
        ):
            unknown.append(name)
    fields = {field: value for field, (_, _, value) in found.items()}
    tools = fields.pop("tool_prompt", 0)
    by_lifetime = member(embedded_json(usage), "cache_creation")
    if "cache_write_tokens" not in fields and isinstance(by_lifetime, dict):
        fields["cache_write_tokens"] = sum(n for n in by_lifetime.values() if type(n) is int)
    if "input_length" in found:
        names = {name for _, name, _ in found.values()}
        if found["input_length"][1] in _WHOLE_INPUT or not names.isdisjoint(EITHER_WAY):
            fields["cache_inside"] = 1
        if isinstance(tools, int) and type(fields["input_length"]) is int:
            fields["input_length"] += tools
    return fields, unknown


def _leaves(usage: Any) -> Iterator[tuple[str, Any]]:
    for name, value in usage.items() if isinstance(usage, dict) else ():
        if isinstance(value, dict) and plain_key(name) not in _FIELD_OF:
            yield from ((f"{name}.{key}", v) for key, v in value.items() if not is_null(v))
        elif not is_null(value):
            yield name, value


def samplings(usage: Any) -> tuple[list[Any], int]:
    """Anthropic sums the requests that a server tool's loop made, and lists them as `iterations`.

    Returns the usage of each, and how many others went to an advisor or made a summary.
    """
    steps = member(embedded_json(usage), "iterations")
    steps = steps if isinstance(steps, list) else []
    own = [step for step in steps if member(step, "type") in (None, "message", "fallback_message")]
    return own if len(own) > 1 else [usage], len(steps) - len(own)


def as_count(value: Any) -> Any:
    """As an integer if it is plainly one, as `8.0` and `"8"` are; otherwise as it is."""
    is_digits = isinstance(value, str) and value.strip().removesuffix(".0").isdecimal()
    if is_digits and len(value) < 16:
        return int(float(value))
    return int(value) if isinstance(value, float) and value.is_integer() else value
