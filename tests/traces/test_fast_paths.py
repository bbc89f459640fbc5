"""A fast path never accepts what the careful one rejects, and never reads it differently."""

import contextlib
import gzip
import json
import random

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings, strategies as st

from kvreplay.arrays import MISSING
from kvreplay.errors import KvreplayError
from kvreplay.trace.read.columns import Field
from kvreplay.trace.read.containers.arrow_pages import table_pages
from kvreplay.trace.read.containers.json_pages import parse_lines, parse_lines_carefully, scan_lines
from kvreplay.trace.read.log import FileLog, Log
from kvreplay.trace.read.pages import as_list
from kvreplay.trace.read.values import Time, read_count, read_id, read_ids, read_time
from kvreplay.trace.tools.inspect import inspect_trace
from traces.helpers import lines
from traces.samples import MOONCAKE, PRETTY, SAMPLES, parquet

MUTATIONS = 120  # of each sample file
NUMBERS = ["0", "7", "-3", "-0", "1.5", "-0.0", "0.30000000000000004", "999999999999999999"]
ODD = [
    *("007", "1.", ".5", "+1", "1e3", "1e999", "-", "NaN", "null", "-null", "nul", "true", ""),
    *(str(2**63), str(2**64), '"a"', '"\\u0061"', '"é"', '"\t"', '"a', "[]", "{}", "1 2"),
    *('1,"a":2', "1}\n{", '1,"b":[2]', "1,", " 1"),
]
ODD_VALUES = [None, True, -1, 1.5, 7.0, 2**53, 2**62, -(2**63), 2**63, 2**64, 10**9, 1e30]
ODD_VALUES += [float("nan"), "7", "", "٣", "1_0", " 7", "x", "2024-01-01", "9" * 30, [], [1], {}]
ODD_VALUES += [
    "2024-02-30 00:00:00",
    "2024-01-01T00:00:60Z",
    "2024-01-01 24:00:00",
    "1\n2",
    "1.500",
]


def readings(page):
    """repr tells 1 from 1.0 and from True."""
    return repr((page.places.tolist(), page.broken, page.records()))


@settings(max_examples=250)
@given(st.data())
def test_the_scanner_and_the_fast_parser_agree_with_the_careful_one(data):
    space = data.draw(st.sampled_from(["", " "]))
    slots = [data.draw(st.sampled_from(NUMBERS[: 2 if i % 4 > 1 else 8])) for i in range(12)]
    slots[data.draw(st.integers(0, 11))] = data.draw(st.sampled_from(ODD + NUMBERS))
    shape = '{"a":_%s,_"t":_%s,_"b":_[%s,_%s]}\n'.replace("_", space)
    block = (shape * 3 % tuple(slots)).encode()
    careful = readings(parse_lines_carefully(1, block.split(b"\n")[:-1]))
    assert readings(parse_lines(1, block.split(b"\n")[:-1])) == careful
    if page := scan_lines(1, block):
        assert readings(page) == careful


@pytest.mark.parametrize("name", ["mooncake", "bailian", "tokens", "lmcache"])
def test_the_scanner_takes_plain_lines_and_no_damaged_ones(name):
    block, dice = SAMPLES[name], random.Random(name)
    assert scan_lines(1, block).records() == list(map(json.loads, block.splitlines()))
    for _ in range(300):
        damaged = mutated(block, dice) + b"\n" * dice.randrange(2)
        if damaged.endswith(b"\n") and (page := scan_lines(1, damaged)):
            assert readings(page) == readings(parse_lines_carefully(1, damaged.split(b"\n")[:-1]))


@pytest.mark.parametrize("width", range(1, 11))
def test_ids_of_one_width_are_read_at_once_and_any_other_byte_is_noticed(width):
    dice = random.Random(width)
    ids = [10 ** (width - 1), 10**width - 1, *(dice.randrange(10**width) for _ in range(30))]
    line = json.dumps({"ids": ids, "after": 12345678}, separators=(",", ":")).encode() + b"\n"
    assert scan_lines(1, line * 2).records() == [json.loads(line)] * 2
    for at in range(9 + width, 11 + 2 * width):  # the second id, and the bytes after it
        for byte in set(range(256)) - {10}:
            damaged = line + line[:at] + bytes([byte]) + line[at + 1 :]
            if page := scan_lines(1, damaged):
                assert page.records() == list(map(json.loads, damaged.splitlines()))


@pytest.mark.parametrize("comma", [",", ", "])
def test_the_scanner_makes_room_for_any_number_of_lines_and_ids(comma):
    rows = [{"at": row, "ids": list(range(row, row + 30))} for row in range(5000)]
    rows[-1]["at"] = 0.5
    block = "".join(json.dumps(row, separators=(comma, ":")) + "\n" for row in rows)
    assert scan_lines(1, block.encode()).records() == rows


def assert_read_as_one_by_one(column, values):
    def both(read_column, read_value, null):
        fast, careful = Field("x", column, {}), Field("x", values, {})
        assert read_column(fast) == careful.each(read_value, null)
        assert fast.faults.keys() == careful.faults.keys()

    def times(field):
        whole, fraction, is_ns = field.times()
        rest = (np.zeros(len(whole)) if part is None else part for part in (fraction, is_ns))
        return list(map(Time, whole, *rest))

    both(lambda field: field.counts().tolist(), read_count, MISSING)
    both(lambda field: field.keys().tolist(), read_id, MISSING)
    both(lambda field: as_list(field.id_lists()), read_ids, [])
    both(times, read_time, Time(MISSING))


@pytest.mark.parametrize("usual", [5, 2.5, "5", "2.5", "2024-01-01 00:00:01.5", [5], [2**64 - 1]])
def test_whole_columns_are_read_as_their_values_are(usual):
    for odd in [*ODD_VALUES, *([one] for one in ODD_VALUES)]:
        for values in ([usual, usual, odd], [odd, usual], [odd]):
            assert_read_as_one_by_one(values, values)
            for kind in (None, pa.uint64(), pa.int32(), pa.list_(pa.uint64())):
                try:
                    table = pa.table({"x": pa.array([values[0], *values], kind)}).slice(1)
                except (pa.ArrowException, OverflowError, TypeError):
                    continue
                (page,) = table_pages(table, FileLog("table", Log(False)))
                assert_read_as_one_by_one(page.column("x"), table["x"].to_pylist())


def mutated(content, dice):
    for _ in range(dice.choice([1, 1, 2, 5])):
        at = dice.randrange(len(content) + 1)
        cut = dice.choice([0, 0, 1, 1, 3, 20, len(content)])
        other = dice.randrange(len(content) + 1)
        inserts = [b"", bytes([dice.randrange(256)]), content[other : other + 30]]
        inserts += [dice.choice(ODD).encode(), bytes([dice.choice(b'0123456789-.,"[]{}\n')])]
        content = content[:at] + dice.choice(inserts) + content[at + cut :]
    return content


def with_an_odd_value(value, dice):
    if not isinstance(value, dict | list) or not value or dice.random() < 0.1:
        return dice.choice(ODD_VALUES)
    copy, key = (
        value.copy(),
        dice.choice(list(value) if isinstance(value, dict) else range(len(value))),
    )
    copy[key] = with_an_odd_value(copy[key], dice)
    return copy


FILES = SAMPLES | {
    "pretty": PRETTY,
    "parquet": parquet(MOONCAKE),
    "gzip": gzip.compress(PRETTY, mtime=0),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FILES)
def test_a_mutated_file_gives_a_sound_trace_or_our_own_error(read, name):
    dice, content = random.Random(name), FILES[name]
    for _ in range(MUTATIONS):
        if content.startswith(b'{"') and dice.random() < 0.6:
            records = list(map(json.loads, content.splitlines()))
            index = dice.randrange(len(records))
            records[index] = with_an_odd_value(records[index], dice)
            changed = lines(records)
        else:
            changed = mutated(content, dice)
        options = dice.choice([{}, {"skip_bad": True}, {"skip_bad": True, "prompts": "new"}])
        with contextlib.suppress(KvreplayError):
            json.dumps(inspect_trace(read(changed, **options)), allow_nan=False)
