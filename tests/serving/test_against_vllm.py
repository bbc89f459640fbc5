"""The simulator against vLLM's own scheduler, on the fixtures that `make oracle` writes."""

from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import pytest

from kvreplay.cache.hit_rule import Hybrid
from kvreplay.config.slo import Slo
from kvreplay.cost.table import DecodeTerms
from kvreplay.serving.spec import ClusterSpec, Watch
from serving.checked import simulate_checked
from serving.scenarios import MS, plain_table, replicas, terms, workload_of

FIXTURES = Path(__file__).parent / "vllm"
SECOND_COPIES = pytest.mark.xfail(
    reason="vLLM computes a prompt's cached last block into a second page; we share the first",
    raises=AssertionError,
    strict=True,
)
CASES = [
    "full-roomy",
    "full-tight-ragged",
    "full-preempting-ragged",
    "full-roomy-replies",
    "full-tight-ragged-replies",
    "full-preempting-ragged-replies",
    "state-roomy",
    pytest.param("full-tight", marks=SECOND_COPIES),
    pytest.param("full-preempting", marks=SECOND_COPIES),
]
HYBRID_CASES = sorted(path.stem for path in FIXTURES.glob("*.json") if "full" not in path.stem)


class Request(NamedTuple):
    arrival_ms: float
    input_tokens: int
    output_tokens: int
    ids: list[int]  # of the full blocks of prompt + reply


class Case(msgspec.Struct, forbid_unknown_fields=True):
    """A fixture; oracle/README.md describes the fields."""

    vllm: str
    block_size: int
    pages: int
    max_batch_tokens: int
    max_seqs: int
    step_ms: float
    token_ms: float
    window: int
    window_groups: int
    state_groups: int
    full_groups: int
    preemptions: int
    requests: list[Request]
    results: list[tuple[int, float, float]]  # hit tokens, TTFT in ms, end to end in ms


def load(name):
    return msgspec.json.decode((FIXTURES / f"{name}.json").read_bytes(), type=Case)


def workload(case, name):
    size = case.block_size
    arrival = np.array([round(each.arrival_ms * MS) for each in case.requests])
    prompts, both = (
        workload_of(
            [(0, n, m, ids[: tokens(n, m) // size]) for _, n, m, ids in case.requests], size
        )
        for tokens in (lambda n, m: n, lambda n, m: n + m - 1)
    )
    if "replies" in name:
        longer = both.prompts
        longer = longer._replace(cacheable=prompts.prompts.cacheable, with_reply=longer.cacheable)
        prompts = prompts._replace(prompts=longer)
    return prompts._replace(arrival=arrival)


def cluster(case):
    """One replica, on which a decode costs as much as a prefill token."""
    time = terms(case.step_ms / 1000, case.token_ms / 1000)
    zeros = np.zeros_like(time.tokens)
    time = time._replace(
        decode=DecodeTerms(time.tokens, zeros, zeros),
        beside_prefill=DecodeTerms(zeros, zeros, zeros),
    )
    replica = replicas(
        table=plain_table(time=time),
        max_batch_tokens=case.max_batch_tokens,
        max_seqs=case.max_seqs,
        capacity_blocks=case.pages,
        idle_limit_blocks=case.pages,
    )
    if case.window_groups or case.state_groups:
        layers = case.window, case.window_groups, False, case.state_groups
        replica = replica._replace(hybrid=Hybrid(case.block_size, *layers, case.max_batch_tokens))
    return ClusterSpec((replica,))


@pytest.mark.parametrize("name", CASES)
def test_every_request_is_served_as_by_vllms_own_scheduler(name):
    case = load(name)
    hit_tokens, ttft_ms, e2e_ms = map(list, zip(*case.results, strict=True))
    ours = simulate_checked(workload(case, name), cluster(case), Watch(Slo(1.0, 1.0)))
    assert ours.cached_tokens.tolist() == hit_tokens
    assert ((ours.first_token - ours.arrival) / MS).tolist() == pytest.approx(ttft_ms, abs=0.01)
    assert ((ours.finish - ours.arrival) / MS).tolist() == pytest.approx(e2e_ms, abs=0.01)
    assert ours.preemptions == case.preemptions


@pytest.mark.parametrize("name", HYBRID_CASES)
def test_a_hybrid_model_hits_as_in_vllm_given_room_and_no_more_in_a_tight_pool(name):
    case = load(name)
    hit_tokens, _, e2e_ms = map(sum, zip(*case.results, strict=True))
    ours = simulate_checked(workload(case, name), cluster(case), Watch(Slo(1.0, 1.0)))
    assert ours.cached_tokens.sum() <= hit_tokens
    if "roomy" in name:
        assert ours.cached_tokens.sum() == pytest.approx(hit_tokens, rel=0.01)
        assert (ours.finish - ours.arrival).sum() / MS == pytest.approx(e2e_ms, rel=0.01)
