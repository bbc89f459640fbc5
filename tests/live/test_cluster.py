"""The live cluster on a clock of the test's own."""

import random
from contextlib import closing

import msgspec
import numpy as np
import pytest
import zmq

from kvreplay.cache.extent import NONE
from kvreplay.live import cluster as cluster_module
from kvreplay.live.cluster import LiveCluster
from kvreplay.live.generation import Generation
from kvreplay.live.kv_events import KvEvents
from kvreplay.live.lateness import Lateness
from kvreplay.live.tokens import ServedPrompt

SMALL = {"model": "llama-3.1-8b", "gpus": 2}


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(cluster_module, "monotonic", lambda: now[0])
    return now


def generation(cluster, tokens, length):
    prompt = ServedPrompt(np.array(tokens, np.uint32), 7, "")
    return Generation(prompt, length, True, cluster.clock_s())


@pytest.mark.parametrize("speedup", [1, 4])
@pytest.mark.parametrize("layout", ["colocated", "1p1d"])
def test_tokens_are_due_when_the_result_says(clock, speedup, layout):
    cluster = LiveCluster(speedup, SMALL | {"layout": layout})
    cluster.start(own := generation(cluster, range(3000), 20), None, None, {})
    times_ms = {}
    for tick in range(10_000):
        clock[0] = tick / 1e4 / speedup
        cluster.catch_up()
        times_ms.setdefault(own.due, tick / 10)
    row = cluster.result().latencies[layout].row(0, named=True)
    assert [times_ms[1], times_ms[20]] == pytest.approx([row["ttft_ms"], row["e2e_ms"]], abs=0.1)


class Index:
    """What a router learns of one replica from its events alone."""

    def __init__(self):
        self.prefixes, self.next_number = {None: ()}, 0

    def hear(self, number, batch):
        assert int.from_bytes(number, "big") == self.next_number
        self.next_number += 1
        for event in msgspec.msgpack.decode(batch)[1]:
            for place, block in enumerate(event["block_hashes"], 1):
                if event["type"] == "BlockRemoved":
                    del self.prefixes[block]
                else:
                    own = tuple(event["token_ids"][: place * event["block_size"]])
                    self.prefixes[block] = self.prefixes[event["parent_block_hash"]] + own


CASES = [
    {},
    {"engine": "sglang"},
    {"layout": "1p1d"},
    {"layout": "1p1d", "router_delay": "20ms"},
    {"layout": "1p1d", "engine": "sglang"},
    {"layout": "1p1d", "fail": ["0.5s:1:0.2s", "1.2s:0:0.1s"]},
    {"tier": "host:1GB:50GB/s", "fail": "1s:0:0.2s"},
    {"model": "gpt-oss-20b"},
]


@pytest.mark.parametrize("options", CASES, ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_every_request_ends_and_events_tell_what_is_cached(clock, monkeypatch, options, seed):
    draw, indexes = random.Random(seed), [Index(), Index()]

    def send(_socket, frames):
        indexes[int(frames[0].split(b"@")[1][-1:])].hear(*frames[1:])

    monkeypatch.setattr(zmq.Socket, "send_multipart", send)
    cluster = LiveCluster(1, SMALL | {"cache": "lru:100MB"} | options)
    is_split, known, sent, awaiting = "layout" in options, [[]], [], []
    with closing(KvEvents(cluster.simulated, "127.0.0.1", 0, "m")) as cluster.kv_events:
        for step in range(600):
            clock[0] += 0.005 if step < 400 else 0.1
            cluster.catch_up()
            if step < 400 and draw.random() < 0.15:
                tokens = draw.choice(known)[:400] + draw.choices(range(9), k=draw.randint(1, 99))
                own, ranks = generation(cluster, tokens, draw.randint(1, 40)), None
                if draw.random() < 0.7:
                    ranks = (0, 1) if is_split else (draw.randrange(2),) * 2
                if ranks and is_split and "engine" not in options:
                    awaiting.append((own, own.length))
                    own.length, ranks = 1, (0, NONE)
                cluster.start(own, ranks, None, {})
                known.append(tokens + [7] * 40)
                sent.append(own)
            for own, length in [each for each in awaiting if each[0].is_prefilled]:
                awaiting.remove((own, length))
                own.length = length
                cluster.decode(own, 1)
            if sent and draw.random() < 0.05:
                cluster.drop(draw.choice(sent[-5:]))
        size, chains = cluster.views[0].block_size, cluster.simulated.requests.chain
        for rank, index in zip(cluster.simulated.ranks, indexes, strict=False):
            told = set(index.prefixes.values())
            for own in sent:
                tokens = tuple(own.prompt.with_reply(own.length - 1).tolist())
                ends = range(size, len(tokens) + 1, size)
                held = rank.block_pool.match(chains.at(own.request), len(ends))
                assert held == sum(tokens[:end] in told for end in ends)
    rows = next(iter(cluster.result().latencies.values()))
    assert [own.failure is None for own in sent] == rows["e2e_ms"].is_not_null().to_list()
    assert all(own.failure or own.due == own.length for own in sent)
    assert sum(own.failure is None for own in sent) > len(sent) / 3


def test_lateness_is_told_only_beyond_its_limit(capsys):
    lateness = Lateness(speedup=10)
    for late_s in [0.001] * 99 + [5.0]:
        lateness.add(late_s)
    lateness.check(5.0)
    assert (capsys.readouterr().err, lateness.notices()) == ("", [])
    lateness.add(0.25)
    lateness.check(10.0)
    assert "250 ms late, which is 2.5 s of simulated time" in capsys.readouterr().err
    assert [each.code for each in lateness.notices()] == ["served_late"]


def test_the_ids_of_evicted_blocks_are_not_kept(clock, monkeypatch):
    monkeypatch.setattr(cluster_module, "_MOST_BLOCKS", 500)
    cluster = LiveCluster(1, SMALL | {"cache": "lru:100blocks"})
    for number in range(300):
        clock[0] += 0.2
        cluster.start(generation(cluster, range(number, number + 800), 1), None, None, {})
    tree = cluster._open.submitted.tree
    assert tree.blocks + len(tree.numbers) < 1000  # of 15,000
