import json

import pytest

from kvreplay.trace.tools.inspect import inspect_trace
from traces.helpers import row
from traces.samples import MOONCAKE, SAMPLES


@pytest.mark.parametrize("name", SAMPLES)
def test_every_format_is_described(cli, save, name):
    path = save(SAMPLES[name])
    status, out, _ = cli("inspect", path)
    assert (status, f"format {name}: it has" in out, "Reuse ceiling" in out) == (0, True, True)
    assert json.loads(cli("inspect", path, "--json").out)["trace"]["format"] == name


def test_figures_worked_out_by_hand(read):
    summary = inspect_trace(read(MOONCAKE))
    assert summary["ceiling"] == {"hit_blocks": 6, "hit_tokens": 3072, "hit_rate": 3072 / 5448}
    assert summary["lengths"]["input_tokens"]["p50"] == 1100
    assert summary["arrivals"]["rate_rps"] == 1
    # Block 0 waits 0.25, 1.25 and 2.5 s; block 1, 1.5 and 2.5 s; block 4, 2.5 s.
    waits = summary["reuse"]["wait_s"]
    assert (waits["min"], waits["p50"], waits["mean"]) == (0.25, 1.5, 10.5 / 6)
    assert summary["reuse"]["distinct_blocks"] == 7
    hottest = [(p["from_token"], p["to_token"], p["requests"]) for p in summary["hottest_prefixes"]]
    assert hottest == [(0, 512, 4), (512, 1024, 3), (1024, 1536, 2)]


def test_conversations_are_described(read):
    conversations = inspect_trace(read(SAMPLES["weka"]))["conversations"]
    assert (conversations["count"], conversations["turns"]["max"]) == (2, 3)
    assert (conversations["span_s"]["max"], conversations["think_s"]["mean"]) == (30, 3.25)


def test_without_ids_the_ceiling_is_unknown(read):
    assert inspect_trace(read(SAMPLES["azure"]))["ceiling"]["hit_rate"] is None


@pytest.mark.parametrize(
    ("rows", "suspicion"),
    [
        ([row(600, [1, 2], 0, 0)], "no output"),
        ([row(600, [1, 2])] * 2, "logged twice"),
        ([row(600, [1, 2], i, 256) for i in range(20)], "exactly 256 tokens"),
        ([row(600, [i, 2], i, i + 1) for i in range(20)], "no block is ever reused"),
        ([row(600, [1, 2], 10**i, i + 1) for i in range(4)] * 5, "nothing arrives for"),
        ([row(1000, [i, 2], i, chat_id=i, parent_chat_id=i - 1) for i in range(3)], "later turns"),
    ],
)
def test_what_looks_wrong_is_listed(read, rows, suspicion):
    assert suspicion in str(inspect_trace(read(rows))["suspicious"])
