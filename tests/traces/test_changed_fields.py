"""Each format's sample, with one field renamed, dropped or rescaled: its totals, or a refusal."""

import csv
import io
import json

import pyarrow.parquet as pq
import pytest

from kvreplay.errors import DataError
from kvreplay.trace.read.formats.format import unit_in_name
from traces.helpers import lines, totals, unknown
from traces.samples import SAMPLES

# Without one of these, a sample is a sound file of other traffic, and nothing can tell.
OPTIONAL = {
    ("aibrix", "prompt_length"),  # the text is then counted
    ("bedrock", "cacheWriteInputTokenCount"),  # SGLang, for one, has reads and no writes
    ("claude-code", "cache_creation_input_tokens"),
    ("dynamo-agentic", "delay"),
    ("dynamo-agentic", "tool_wait_ms"),
    ("pi", "cacheWrite"),
    ("usage", "cache_creation_input_tokens"),
}


def records_of(content):
    if content.startswith(b"PAR1"):
        return pq.read_table(io.BytesIO(content)).to_pylist()
    if content[:1] == b"[":
        return json.loads(content)
    if content[:1] == b"{":
        return list(map(json.loads, content.splitlines()))
    return list(csv.DictReader(io.StringIO(content.decode())))


def keys_in(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return {*(value if isinstance(value, dict) else ()), *(k for v in inner for k in keys_in(v))}


def changed(value, key, change):
    """`change` gives the pairs that take the place of that key and its value, at any depth."""
    if isinstance(value, list):
        return [changed(each, key, change) for each in value]
    if not isinstance(value, dict):
        return value
    inner = {name: changed(each, key, change) for name, each in value.items()}
    return dict(
        pair for item in inner.items() for pair in (change(*item) if item[0] == key else [item])
    )


def scaled(factor, only_from=0.0, name=None):
    def change(key, value):
        try:
            number = float(value)
        except (TypeError, ValueError):
            return [(key, value)]
        return [(name or key, number * factor if number >= only_from else value)]

    return change


CHANGES = {
    "in capitals": lambda key, value: [(key.upper(), value)],
    "with a prefix": lambda key, value: [(f"my_{key}", value)],
    "with a suffix": lambda key, value: [(f"{key}_v2", value)],
    "dropped": lambda key, value: [],
}


def known_totals(trace):
    """None for what the trace says that it does not know."""
    requests, prompts, outputs, seconds = totals(trace)
    doubts = set(unknown(trace))
    has_no_clock = doubts - {"outputs_unknown"} or trace.has_notice("arrivals_made_up")
    return (
        requests,
        prompts,
        None if "outputs_unknown" in doubts else outputs,
        None if has_no_clock else seconds,
    )


def misreadings(read, name, change, keys):
    """By the key changed: the totals that are not right, said to be unknown, or refused."""
    records = records_of(SAMPLES[name])
    right, wrong = known_totals(read(lines(records))), {}
    for key in sorted(keys(keys_in(records))):
        try:
            trace = read(lines(changed(records, key, change)))
        except DataError:
            continue
        # An estimate from text counts each message's role too.
        slack = 0.01 if trace.has_notice("tokens_estimated") else 0
        pairs = zip(known_totals(trace), right, strict=True)
        if any(ours is not None and ours != pytest.approx(v, rel=slack) for ours, v in pairs):
            wrong[key] = known_totals(trace)
    return wrong


@pytest.mark.parametrize("how", CHANGES)
@pytest.mark.parametrize("name", SAMPLES)
def test_a_field_that_is_renamed_or_dropped(read, name, how):
    optional = {key for sample, key in OPTIONAL if sample == name and how == "dropped"}
    # A server's count of a prompt without a prefix is only more exact than the client's.
    optional |= {"server_input_tokens"}
    assert misreadings(read, name, CHANGES[how], lambda keys: keys - optional) == {}


@pytest.mark.parametrize("factor", [1e-3, 1e3])
@pytest.mark.parametrize("name", SAMPLES)
def test_a_date_in_another_unit(read, name, factor):
    dates = scaled(factor, only_from=1e9 if factor > 1 else 1e12)
    # A name that gives the unit is believed.
    assert misreadings(read, name, dates, lambda keys: filter(has_no_unit, keys)) == {}


def has_no_unit(key):
    return unit_in_name(key) is None


@pytest.mark.parametrize(("name", "factor"), [("mooncake", 1e3), ("bailian", 1e6), ("aibrix", 1e3)])
def test_a_time_whose_name_gives_another_unit(read, name, factor):
    in_us = scaled(factor, name="timestamp_us")
    assert misreadings(read, name, in_us, lambda keys: {"timestamp"}) == {}


@pytest.mark.parametrize("factor", [2, 1000])
@pytest.mark.parametrize("name", ["burstgpt", "langfuse", "gemini-cli", "tokens", "weka", "dynamo"])
def test_a_count_that_the_others_contradict(read, name, factor):
    counts = {"Request tokens", "Response tokens", "input", "output", "input_length", "block_size"}
    assert misreadings(read, name, scaled(factor), lambda keys: keys & counts) == {}
