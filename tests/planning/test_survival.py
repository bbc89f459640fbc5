"""Peaks, seeds, spares and headroom: each winner is run again under what it had to survive."""

import random

import pytest
from msgspec.structs import replace

import kvreplay
from planning.small_traces import LLAMA, chat_rows

SPACE = LLAMA | {"gpus": 16, "tp": 1, "router": "least-loaded", "layout": "colocated"}
SPACE |= {"slo_ttft": "400ms", "attainment": 0.9, "workers": 1}


def peaked(quiet_s=1500, peak_per_s=3):
    """A request a second, and then five busy minutes. Each takes a third of a second."""
    dice, rows, now_s = random.Random(0), [], 0.0
    while now_s < quiet_s + 300:
        rows.append({"timestamp": round(1000 * now_s), "input_length": 12_000, "output_length": 5})
        now_s += dice.expovariate(1 if now_s < quiet_s else peak_per_s)
    return rows


def plan(rows, **options):
    return kvreplay.plan(rows, **SPACE | options).summary


def rerun(rows, winner, **options):
    served = kvreplay.run(rows, **winner.options | options).summary.serving[0]
    return replace(served, max_load_range=None)


def test_a_plan_holds_at_the_peak_that_the_average_hides():
    summary = plan(rows := peaked(), attainment=0.93, window="none")
    winner = summary.winner
    assert winner.serving.worst_window_attainment < 0.93 <= winner.slo_attainment
    default = plan(rows, attainment=0.93).winner
    assert default.gpus > winner.gpus
    assert rerun(rows, default, speedup=default.headroom.holds_at).worst_window_attainment >= 0.93


@pytest.mark.parametrize("exhaustive", [False, True])
def test_with_a_window_every_one_meets_the_target_and_the_day_is_sized(exhaustive):
    rows = peaked()
    average, summary = (
        plan(rows, attainment=0.93, window="none"),
        plan(rows, attainment=0.93, window="5min", exhaustive=exhaustive),
    )
    winner = summary.winner
    assert winner.gpus > average.winner.gpus
    assert rerun(rows, winner).worst_window_attainment == winner.worst_attainment >= 0.93
    assert rerun(rows, winner, gpus=winner.gpus - 1).worst_window_attainment < 0.93
    assert [period.start_s for period in summary.periods] == [300 * n for n in range(6)]
    assert sum(period.requests for period in summary.periods) == len(rows)
    assert max(p.gpus for p in summary.periods[:5]) < summary.periods[5].gpus == winner.gpus


@pytest.mark.parametrize(
    ("options", "resamples"), [({"growth": 2}, False), ({"rate": 20}, False), ({}, True)]
)
def test_seeds_are_runs_that_can_be_repeated_and_the_winner_holds_on_each(options, resamples):
    rows = chat_rows(1, 60)
    summary = plan(rows, seeds=4, seed=7, **options)
    again = [
        rerun(rows, summary.winner, seed=7 + n, resample=resamples and n > 0).slo_attainment
        for n in range(4)
    ]
    assert (summary.seeds.slo_attainment, summary.seeds.resampled) == (again, resamples)
    assert summary.winner.worst_attainment == min(again) >= 0.9


def test_random_arrivals_are_planned_for_on_every_seed_that_is_tried():
    assert plan(chat_rows(1, 60)).seeds is None
    dearer = 0
    for rows in (chat_rows(seed, 60) for seed in range(4)):
        first, found = plan(rows, growth=2, seeds=1), plan(rows, growth=2)
        assert found.seeds.meets_slo == [True] * 8
        was_lucky = not all(first.seeds.meets_slo)
        assert any("--seeds 8" in warning for warning in first.warnings) == was_lucky
        assert (
            found.winner.gpus == (plan(rows, growth=2, seeds=8) if was_lucky else first).winner.gpus
        )
        dearer += found.winner.gpus > first.winner.gpus
    assert dearer > 0


def test_headroom_holds_at_that_rate_and_at_the_traces_own():
    rows = chat_rows(3, 200, per_s=20)
    winner = plan(rows, headroom=2).winner
    assert winner.gpus > plan(rows).winner.gpus
    assert winner.worst_attainment == rerun(rows, winner, speedup=2).slo_attainment >= 0.9
    assert winner.slo_attainment == rerun(rows, winner).slo_attainment


def test_the_limit_is_not_named_from_misses_that_no_rate_changes():
    rows = chat_rows(0, 200, per_s=20)
    for row in rows[::12]:
        row |= {
            "input_length": 200_000,
            "hash_ids": [10**6 + row["timestamp"] * 400 + n for n in range(391)],
        }
    limit = plan(rows).winner.limit
    assert limit.misses["rejected"] == max(limit.misses.values())
    assert limit.cause not in (None, "rejected")


def test_a_class_that_can_never_meet_its_slo_is_named():
    rows = [row | {"tier": "vip" if n == 3 else "free"} for n, row in enumerate(chat_rows(0))]
    summary = plan(rows, class_by="tier", class_="vip:ttft=1ms")
    assert "100.0% of class vip's prompts exceed the TTFT limit" in summary.sentence
    assert summary.search.pruned == summary.search.deployments


def test_a_late_peak_does_not_dilute_the_loss_of_a_spare():
    times_s = [*range(0, 30_000, 20), *range(30_000, 30_300, 10)]
    rows = [{"timestamp": 1000 * t, "input_length": 500, "output_length": 5} for t in times_s]
    assert [plan(rows, spare=n).winner.gpus for n in (0, 1, 3)] == [1, 2, 4]
