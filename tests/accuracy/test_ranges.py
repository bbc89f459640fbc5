"""The stretch of a cost's times, and the ranges that `run` and `plan` make of it."""

import json
import math

import msgspec
import pytest
from msgspec.structs import replace

import kvreplay
from accuracy.made_up import measured, write_csv
from kvreplay.cost.accuracy import Accuracy
from kvreplay.cost.calibration import calibrated
from kvreplay.cost.catalogue.lookup import load_gpu
from kvreplay.cost.profile import Errors, ReplicaLoad, ReuseErrors
from kvreplay.evaluate import stretch as stretching
from kvreplay.fit.calibration.validate import validate
from planning.small_traces import chat_file

ERRORS = Errors(
    basis="rows",
    ttft=0.2,
    tpot=0.1,
    tpot_p90=0.3,
    reuse=ReuseErrors(basis="agents", ttft=0.2, tpot=0.1, stretch=(0.7, 1.1)),
    stretch=(0.8, 1.25),
    pd_stretch=(0.9, 1.5),
    max_context_tokens=1000,
    max_batch=8,
)
LOAD = ReplicaLoad(context=1000, batch=8, gpus=1)
LLAMA = {"model": "llama-3.1-8b", "gpu": "h100", "tp": 1}


def stretch(errors=ERRORS, reuse=False, untested=(), **load):
    return Accuracy("It is", errors, 8, untested).stretch(reuse, replace(LOAD, **load))


def profile_file(tmp_path, **errors):
    profile = replace(calibrated(load_gpu("h100")), errors=replace(ERRORS, reuse=None, **errors))
    (path := tmp_path / "profile.json").write_bytes(msgspec.json.encode(profile))
    return str(path)


def test_the_stretch_is_that_of_like_traffic_and_layouts():
    assert [
        stretch(reuse=reuse, setup=(kind,))
        for reuse in (False, True)
        for kind in ("colocated", "pd")
    ] == [
        (0.8, 1.25),
        (0.9, 1.5),
        (0.7, 1.1),
        (0.7, 1.5),
    ]


def test_it_is_wider_outside_the_validated_range_up_to_a_limit():
    assert stretch(context=4000, untested=("a", "b")) == pytest.approx((0.8**2, 1.25**2))
    assert stretch(batch=2**20) == pytest.approx((0.8**2.5, 1.25**2.5))


def test_a_profiles_stretch_widens_with_each_doubling_from_its_nearest_run():
    loads = (LOAD, replace(LOAD, batch=64))
    own = replace(ERRORS, stretch=(0.95, 1.05), loads=loads, widening=0.1)
    assert stretch(own, batch=64) == (0.95, 1.05)
    wider = math.exp(0.4)
    far = stretch(own, context=500, batch=128, gpus=2, setup=("pd",))
    assert far == pytest.approx((0.95 / wider, 1.05 * wider))


def test_one_point_gives_a_usable_profile(cli, tmp_path):
    point, out = write_csv(tmp_path / "m.csv", [measured(concurrency=8)]), tmp_path / "p.json"
    outcome = cli("calibrate", point, "--out", out)
    assert (outcome.status, outcome.err) == (0, "")
    for other in (measured(concurrency=4), measured(concurrency=16)):
        before, after = (
            max(abs(point.error) for point in validate([other], cost).points)
            for cost in ("calibrated", str(out))
        )
        assert after < before / 2
    assert [load["batch"] for load in json.loads(out.read_text())["errors"]["loads"]] == [8]


def test_a_runs_range_is_its_most_load_with_stretched_steps(tmp_path, monkeypatch):
    options = LLAMA | {"gpus": 1, "layout": "colocated", "slo_ttft": "1s", "slo_tpot": "30ms"}
    trace, cost = (
        chat_file(tmp_path),
        profile_file(tmp_path, max_context_tokens=10**6, max_batch=10**6),
    )
    summary = kvreplay.run(trace, cost=cost, **options).summary
    (low, high), load = summary.serving[0].max_load_range, summary.serving[0].max_load
    assert low < load / 1.25 < load / 0.8 <= high * 1.005
    spec = stretching.Scenario.spec
    for factor, end in ((1.25, low), (0.8, high)):
        monkeypatch.setattr(
            stretching.Scenario, "spec", lambda *given, f=factor: stretching.scaled(spec(*given), f)
        )
        found = kvreplay.run(trace, cost=cost, **options).summary.serving[0].max_load
        assert end == pytest.approx(found, rel=0.08)


def test_a_plan_stretches_each_design_by_its_own_error(tmp_path):
    """PD's error is so large that no split would do, and colocated has none."""
    errors = {"stretch": (1.0, 1.0), "pd_stretch": (1.0, 100.0)}
    options = LLAMA | {"gpus": 8, "slo_ttft": "2s", "workers": 1}
    plan = kvreplay.plan(
        chat_file(tmp_path), cost=profile_file(tmp_path, **errors), **options
    ).summary
    assert plan.gpus_range == [plan.winner.gpus, plan.colocated.gpus]


def test_a_plan_that_no_size_saves_has_no_high_end(cli, tmp_path):
    cost = profile_file(tmp_path, stretch=(1.0, 100.0), pd_stretch=(1.0, 100.0))
    flags = [
        "--model",
        "llama-3.1-8b",
        "--gpu",
        "h100",
        "--gpus",
        4,
        "--workers",
        1,
        "--cost",
        cost,
    ]
    plan = json.loads(cli("plan", chat_file(tmp_path), *flags, "--json").out)
    assert plan["gpus_range"] == [plan["winner"]["gpus"], None]
    assert "to more than 4 GPUs" in " ".join(cli("plan", chat_file(tmp_path), *flags).out.split())
