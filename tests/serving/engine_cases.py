"""Reads the fixtures that `make oracle` writes, and serves them. See oracle/README.md."""

from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import pytest

import kvreplay
from kvreplay.arrays import Prompts
from kvreplay.cache.hit_rule import Hybrid
from kvreplay.config.slo import Slo
from kvreplay.cost.table import DecodeTerms
from kvreplay.plugins.loading import Plugin
from kvreplay.serving.spec import Classes, ClusterSpec, Watch, Workload
from serving.checked import simulate_checked
from serving.scenarios import MS, ints, plain_table, replicas, terms

FIXTURES = Path(__file__).parent


class Request(NamedTuple):
    arrival_ms: float
    input_tokens: int
    output_tokens: int
    ids: list[tuple[int, int]]  # runs of (first, count), for the full blocks of prompt + reply
    priority: int = 0


class Case(msgspec.Struct, forbid_unknown_fields=True):
    release: str
    block_size: int
    pages: int
    max_batch_tokens: int
    max_seqs: int
    step_ms: float
    token_ms: float
    max_context_tokens: int
    requests: list[Request]
    results: list[tuple[int, float, float, int]]  # hit tokens, TTFT and end in ms, preemptions
    window: int = 0
    window_groups: int = 0
    state_groups: int = 0
    full_groups: int = 1
    schedules_ahead: bool = False
    exact_lengths: bool = False
    splits_tail: bool = False
    attention_ranks: int = 1
    stages: int = 1
    least_chunk_tokens: int = 4096


def names(engine):
    return sorted(path.stem for path in (FIXTURES / engine).glob("*.json"))


def load(engine, name):
    return msgspec.json.decode((FIXTURES / engine / f"{name}.json").read_bytes(), type=Case)


def chains(paths):
    """The parent and start of each chain, and each path's chain."""
    parent, start, end, found, chain_of = [], [], [], [], {}
    for path in paths:
        chain = -1
        for depth, block in enumerate(path):
            key = chain, depth, block
            if key not in chain_of:
                if chain < 0 or end[chain] != depth:
                    parent.append(chain)
                    start.append(depth)
                    end.append(depth)
                    chain = len(parent) - 1
                chain_of[key], end[chain] = chain, depth + 1
            chain = chain_of[key]
        found.append(chain)
    return ints(parent), ints(start), ints(found)


def workload(case, repeats_replies):
    arrival, n, m, runs, priority = zip(*case.requests, strict=True)
    n, m, size = ints(n), ints(m), case.block_size
    named = (n + m - 1 if repeats_replies else n) // size
    ids = ([id_ for first, count in each for id_ in range(first, first + count)] for each in runs)
    tree = chains(path[:blocks] for path, blocks in zip(ids, named.tolist(), strict=True))
    prompts = Prompts(*tree, n // size, (n - 1) // size, -(-n // size))
    levels = tuple(range(max(priority) + 1))
    return Workload(
        prompts._replace(with_reply=named) if repeats_replies else prompts,
        size,
        ints([round(ms * MS) for ms in arrival]),
        n,
        m,
        np.arange(len(n)),
        has_exact_lengths=case.exact_lengths,
        classes=Classes(
            ints(priority), tuple(map(str, levels)), (Slo(1, 1),) * len(levels), levels
        ),
    )


def cluster(case, engine):
    """One replica, on which a decode costs as much as a prefill token. One rank serves all."""
    time = terms(case.step_ms / 1000, case.token_ms / 1000, largest=case.max_batch_tokens)
    zeros = np.zeros_like(time.tokens)
    time = time._replace(
        decode=DecodeTerms(time.tokens, zeros, zeros, zeros),
        beside_prefill=DecodeTerms(zeros, zeros, zeros, zeros),
    )
    replica = replicas(
        table=plain_table(time=time, excess=time)._replace(
            stage_shares=(1 / case.stages,) * case.stages,
            least_chunk_tokens=case.least_chunk_tokens,
        ),
        max_batch_tokens=case.max_batch_tokens,
        max_seqs=case.max_seqs,
        max_context_tokens=case.max_context_tokens,
        capacity_blocks=case.pages,
        idle_limit_blocks=case.pages,
        ranks=case.attention_ranks,
        schedules_ahead=case.schedules_ahead,
    )
    if case.window_groups or case.state_groups:
        layers = case.window, case.window_groups, False, case.state_groups
        hybrid = Hybrid(case.block_size, *layers, case.max_batch_tokens)
        replica = replica._replace(hybrid=hybrid._replace(splits_tail=case.splits_tail))
    policy = "radix" if engine == "sglang" else "lru"
    return ClusterSpec((replica,), policy, Plugin("first rank", FirstRank), scheduler=engine)


class FirstRank(kvreplay.Router):
    def route(self, request, replicas):
        return 0


def assert_served_alike(case, engine, repeats_replies, run=simulate_checked):
    hit_tokens, ttft_ms, e2e_ms, preemptions = map(list, zip(*case.results, strict=True))
    ours = run(workload(case, repeats_replies), cluster(case, engine), Watch(Slo(1.0, 1.0)))
    assert ours.cached_tokens.tolist() == hit_tokens
    assert ((ours.first_token - ours.arrival) / MS).tolist() == pytest.approx(ttft_ms, abs=0.001)
    assert ((ours.finish - ours.arrival) / MS).tolist() == pytest.approx(e2e_ms, abs=0.001)
    assert np.bincount(ours.preempted, minlength=len(hit_tokens)).tolist() == preemptions
