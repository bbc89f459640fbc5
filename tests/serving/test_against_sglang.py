"""The simulator against SGLang's own scheduler, on the fixtures that `make oracle` writes."""

import csv
import gzip
import json
from pathlib import Path

import pytest

from kvreplay.serving.simulate import simulate
from serving.engine_cases import Case, Request, assert_served_alike, load, names

CHAT = Path(__file__).parents[3] / "shared" / "cases" / "sglang"


@pytest.mark.parametrize("name", names("sglang"))
def test_every_request_is_served_as_by_sglangs_own_scheduler(name):
    assert_served_alike(load("sglang", name), "sglang", "replies" in name)


@pytest.mark.skipif(not CHAT.is_dir(), reason="../shared/cases/sglang is absent")
@pytest.mark.parametrize(("name", "ranks"), [("chat_24k", 1), ("chat_24k_reserve_0.3", 2)])
def test_so_are_long_chats_that_reserve_the_most(name, ranks):
    with gzip.open(CHAT / "chat.jsonl.gz") as lines:
        rows = [json.loads(line) for line in lines]
    requests = []
    for row in rows:
        prompt, reply = row["input_tok_ids"], row["output_tok_ids"]
        ids = [(token, 1) for token in prompt + reply]
        requests.append(Request(row["arrival_time_ns"] / 1e6, len(prompt), len(reply), ids))
    _, *table = csv.reader((CHAT / f"{name}.csv").read_text().splitlines())
    results = [(int(hit), float(ttft), float(e2e), int(n)) for _, hit, ttft, e2e, n in table]
    case = Case("1.0.1", 1, 24_000, 8192, 256, 10, 0.02, 32_768, requests, results)
    case.attention_ranks = ranks
    assert_served_alike(case, "sglang", repeats_replies=True, run=simulate)
