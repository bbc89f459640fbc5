import math

import pytest

import kvreplay
from planning.exhaustive import cheapest, frontier, staircase, try_everything
from planning.small_traces import LLAMA, chat_file

BASE = LLAMA | {"gpus": 5, "gpu": ["h100"], "tp": [1, 2], "router": ["kv-aware", "round-robin"]}
EVERY_KIND = {"layout": ["colocated", "pd", "conditional"]}
ONE_KIND = {"tp": [1], "router": ["kv-aware"]}
SPACES = {
    "tight ttft": {"slo_ttft": "150ms"},
    "tight tpot": {"slo_ttft": "300ms", "slo_tpot": "7ms", "conditional_tokens": 1000},
    "two gpus with prices": ONE_KIND
    | {"gpu": ["h100", "a100"], "price": {"h100": 0.3, "a100": 0.1}, "slo_ttft": "450ms"},
    "priced tiers": ONE_KIND
    | {
        "gpus": 4,
        "tier": ["host:64GB", "pool:1TB:100GB/s:shared:write-through"],
        "price": {"h100": 2, "host": 0.25, "pool": 0.5},
        "kv_pool": "40000tok",
        "slo_ttft": "250ms",
    },
    "another tp for decode": {"decode_tp": [2], "router": ["least-loaded"], "slo_ttft": "150ms"},
    "warm-up, growth and sglang": ONE_KIND
    | {"warmup": 0.2, "growth": 1.5, "scheduler": "sglang", "slo_ttft": "350ms"},
    "closed loop": ONE_KIND | {"concurrency": 10, "slo_ttft": "200ms"},
}


def brief(found):
    """A candidate of the plan, in the twin's terms."""
    kind = "conditional" if "conditional" in found.layout else found.family
    return found.price_per_hour or found.gpus, found.slo_attainment, kind


def wanted(tried):
    return float(tried.cost), tried.attainment, tried.kind


@pytest.mark.parametrize(("seed", "name"), list(enumerate(SPACES)))
def test_plan_equals_exhaustive_search(tmp_path, seed, name):
    trace, space = kvreplay.read_trace(chat_file(tmp_path, seed)), BASE | SPACES[name]
    tried = try_everything(trace, **space)
    winners, space = set(), space | EVERY_KIND
    for attainment in (0.4, 0.75, 0.9, 1.0):
        plan, guided = (
            kvreplay.plan(
                trace, attainment=attainment, workers=1, seeds=1, exhaustive=each, **space
            ).summary
            for each in (True, False)
        )
        winner = cheapest(tried, attainment)
        assert (guided.winner and brief(guided.winner)[0]) == (winner and wanted(winner)[0])
        winners.add(winner)
        assert (plan.winner and brief(plan.winner)) == (winner and wanted(winner))
        if plan.search.pruned == plan.search.deployments:
            continue  # no size can meet the SLO, so the closest is not looked for

        floor = min(0.5, attainment)
        points = frontier(tried, floor, winner.cost * 3 / 2 if winner else math.inf)
        if winner:
            points = staircase(t for t in tried if t.cost < points[0].cost) + points
        assert [brief(point) for point in plan.frontier] == [wanted(point) for point in points]

        for choice, kinds in ((plan.colocated, ["colocated"]), (plan.pd, ["pd", "conditional"])):
            own = frontier([t for t in tried if t.kind in kinds], floor, math.inf)
            best = cheapest(tried, attainment, kinds)
            assert choice.meets_slo == (best is not None)
            if best := best or (own and own[-1]):
                assert brief(choice) == wanted(best)
                assert choice.serving.e2e_ms.p90 == best.e2e_p90_ms
    assert len(winners) > 1, "the space is too easy or too hard to test the search"


def test_the_counts_cover_the_whole_space(tmp_path):
    space = BASE | ONE_KIND | {"gpus": 8, "tp": [1, 2], "slo_ttft": "100ms", "attainment": 0.8}
    space |= EVERY_KIND
    counts = kvreplay.plan(chat_file(tmp_path), workers=1, exhaustive=True, **space).summary.search
    assert counts.deployments == (8 + 2 * 28) + (4 + 2 * 6)
    assert min(counts.simulated, counts.stopped_early, counts.pruned, counts.dearer) > 0
