"""A notice is a code and its fields, and is put in words last."""

import ast
import json
import re
import tomllib
from string import Formatter

import pytest
from msgspec import structs

import kvreplay
from kvreplay.words.notices import notice
from project.test_layers import SOURCE, modules

GROUPS = tomllib.loads((SOURCE / "words" / "notices.toml").read_text("utf-8"))
WORDS = {code: words for group in GROUPS.values() for code, words in group.items()}


def calls(name):
    for _, text in modules():
        for node in ast.walk(ast.parse(text)):
            called = getattr(node, "func", None)
            if name in (getattr(called, "id", None), getattr(called, "attr", None)):
                yield node


def test_each_notice_is_made_somewhere_with_just_the_fields_that_its_words_have():
    assert len(WORDS) == sum(map(len, GROUPS.values()))
    made = set()
    for call in calls("notice"):
        codes = [each.value for each in ast.walk(call.args[0]) if isinstance(each, ast.Constant)]
        for code in codes:
            names = {name for _, name, _, _ in Formatter().parse(WORDS[code]) if name}
            fields = {name for name in names if not name.startswith("--")}
            assert fields == {keyword.arg for keyword in call.keywords}, code
        made.update(codes)
    assert made == WORDS.keys()


def test_code_asks_only_for_notices_that_exist():
    asked = {call.args[0].value for call in calls("has_notice") if hasattr(call.args[0], "value")}
    assert {code for code in asked if isinstance(code, str)} == {
        "all_at_once",
        "arrivals_made_up",
        "delay_from_arrival",
        "replies_assumed",
        "ttft_may_be_late",
    }


def test_no_code_takes_a_message_apart():
    text = r"(str\((error|notice|each|warning)\)|message|warning|\.sentence)"
    apart = r"\.(startswith|endswith|r?partition|r?split|replace)\((?!\"\\n\"|\))"
    assert [name for name, source in modules() if re.search(text + apart, source)] == []


def test_counts_shares_and_flags_are_put_in_words_last():
    one, two = (notice("moved_after_waits", count=count) for count in (1, 2000))
    assert (str(one)[:13], str(two)[:18]) == ("1 request mov", "2,000 requests mov")
    assert "12.5% busy" in str(notice("nearly_idle", busy=0.125, option="speedup"))
    small = notice("kv_pool_in_doubt", tp="{--tp}", pool=8e10, times="")
    assert str(small).startswith("at TP {--tp} the KV pool is only 80 GB")
    assert str(small).endswith(" --kv-pool")
    of_a_pool = str(structs.replace(small, pool="decode").about("log"))
    assert of_a_pool.startswith("log: the decode pool: at TP {--tp}")
    assert of_a_pool.endswith(" --decode-kv-pool")


@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("run --gpus 1", "pd_skipped"),
        ("curve --gpu l40s --tp 2", "links_are_pcie"),
        ("plan --gpus 1 --workers 1", "not_searched"),
        ("frontier --gpus 1 --workers 1 --concurrency 4", "not_searched"),
    ],
)
def test_a_summary_gives_each_warning_with_its_code(command, code, cli, root):
    name, *flags = command.split()
    outcome = cli(name, root / "tests/reports/version1/chat.jsonl", *flags, "--json")
    summary = json.loads(outcome.out)
    assert [each["message"] for each in summary["notices"]] == summary["warnings"]
    assert code in [each["code"] for each in summary["notices"]]


def test_a_sweep_counts_a_warning_whole_whatever_its_words_hold(demo):
    options = {"gpus": 1, "layout": "colocated", "tier": "a | b:1kB:1GB/s", "price": "h20=1"}
    swept = kvreplay.sweep(
        {"traces": [demo], "options": options, "grid": {"seed": [1, 2]}}, workers=1
    )
    free = [each.message for each in swept.summary.notices if each.code == "tier_is_free"]
    assert free == ["2 of 2 points warned: the a | b tier has no --price, and counts as free"]
