"""`--sessions`, and where `--growth` starts its copies."""

import numpy as np
import pytest

import kvreplay
from kvreplay.trace.tools.grow import grow
from kvreplay.trace.tools.sessions import steady_sessions
from traces.helpers import check_invariants


def conversations(starts_s, gaps_s=(10, 10, 10)):
    rows = [
        {"timestamp": round(1000 * (start + at)), "session_id": n, "output_length": 5}
        | {
            "input_length": 512 * (turn + 2),
            "hash_ids": [0, *range(100 * n + 1, 100 * n + turn + 2)],
        }
        for n, start in enumerate(starts_s)
        for turn, at in enumerate(np.cumsum([0, *gaps_s]).tolist())
    ]
    return kvreplay.read_trace(rows, time_unit="ms")


def starts_s(trace):
    return trace.arrival_ns[np.unique(trace.conversation, return_index=True)[1]] / 1e9


def test_copies_have_no_bursts_of_their_own():
    sparse = conversations(np.sort(np.random.default_rng(0).uniform(0, 2200, 22)))
    counts = np.histogram(starts_s(grow(sparse, 100)), np.arange(0, sparse.duration_s - 100, 60))[0]
    assert counts.var() < 2 * counts.mean()  # Poisson gives 1


def test_copies_follow_the_traces_own_rate():
    peaked = conversations(
        np.concatenate([np.linspace(0, 3000, 300), np.linspace(1000, 1500, 450)])
    )
    counts = np.histogram(starts_s(grow(peaked, 10)), 6, (0, 3000))[0]
    assert counts / 10 == pytest.approx([50, 50, 500, 50, 50, 50], rel=0.1)


def test_the_load_is_steady_from_the_start_and_long_gaps_are_cut():
    trace = steady_sessions(
        conversations(range(5), (10, 10, 86_400)), 500, 300, 1800, 0, 300 * 10**9, 1
    )
    check_invariants(trace)
    arrival_s = trace.arrival_ns[trace.lead_in : -trace.spare] / 1e9
    counts = np.histogram(arrival_s, 6)[0]
    assert trace.duration_s == pytest.approx(1800, abs=2)
    assert counts == pytest.approx([500 * 300 / ((10 + 10 + 300) / 3)] * 6, rel=0.1)
    later = trace.arrival_ns[trace.previous_turn] * (trace.previous_turn >= 0) > 0
    assert set((trace.arrival_ns - trace.arrival_ns[trace.previous_turn])[later] // 10**9) == {
        10,
        300,
    }


def test_caches_start_as_warm_as_they_stay_and_sessions_share_only_what_conversations_do():
    result = kvreplay.run(
        conversations(range(5), (100,) * 9),
        sessions=300,
        duration="20min",
        cache="infinite",
        layout="none",
    )
    measured = result.requests.filter(~result.requests["warmup"])
    is_first_turn = measured["input_tokens"] == 1024
    assert set(measured.filter(is_first_turn)["cached_tokens"]) == {512}
    later = measured.filter(~is_first_turn)
    assert (later["cached_tokens"] == later["input_tokens"] - 512).all()


def test_the_burst_that_fills_the_caches_is_no_overload_and_a_seed_fixes_the_load(demo):
    def run(seed):
        return kvreplay.run(
            demo, sessions=100, duration="3min", layout="colocated", seed=seed
        ).summary

    first = run(0)
    assert not first.serving[0].overloaded
    assert first.serving[0].duration_s == pytest.approx(180, abs=30)
    assert first == run(0) != run(1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"duration": "1h"}, "give that too"),
        ({"sessions": 5, "concurrency": 5}, "give one"),
        ({"sessions": 10**7, "duration": "600h"}, "more than 100,000,000 requests"),
        ({"sessions": 5, "duration": 0}, "from 1s"),
    ],
)
def test_a_load_that_cannot_be_made_is_refused(demo, options, words):
    with pytest.raises(kvreplay.UsageError, match=words):
        kvreplay.run(demo, **options)


def test_a_trace_without_conversations_has_no_sessions():
    rows = [{"timestamp": 1000 * n, "input_length": 9, "output_length": 1} for n in range(9)]
    with pytest.raises(kvreplay.DataError, match="needs conversations"):
        kvreplay.run(rows, sessions=3)
