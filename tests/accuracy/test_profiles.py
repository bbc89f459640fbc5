"""Which efficiencies a GPU gets, and what a report says of them."""

import json

import msgspec
import pytest
from msgspec.structs import replace

from cost.builders import warnings_of
from kvreplay.cost.accuracy import Accuracy
from kvreplay.cost.calibration import calibrated, load_profile, shipped
from kvreplay.cost.catalogue.lookup import gpu_names, load_gpu, model_names
from kvreplay.cost.cost import Cost
from kvreplay.cost.deployment import deploy, deploy_on
from kvreplay.cost.options import HardwareOptions
from kvreplay.cost.profile import Errors, Overheads, ReuseErrors
from kvreplay.engines.rules import engine_rules
from kvreplay.errors import DataError

NO_REUSE = {"reuse": False, "colocated": True, "pd": True}


def accuracy(kind="calibrated", **options):
    return Cost(deploy(HardwareOptions(**options)), kind).accuracy


def test_every_gpu_has_every_kernel_and_nothing_is_keyed_by_a_model():
    assert len({len(calibrated(load_gpu(name)).kernels) for name in gpu_names()}) == 1
    values = repr(msgspec.structs.replace(shipped(), fitted_sources=()))
    assert not [name for name in model_names() if name in values]


def test_a_gpu_without_timings_takes_its_familys_and_says_so():
    assert calibrated(load_gpu("gb300")).kernels == calibrated(load_gpu("b200")).kernels
    assert "family's values (from b200)" in warnings_of(deploy(HardwareOptions(gpu="gb300")))[0]
    assert warnings_of(deploy(HardwareOptions(gpu="h100"))) == ()
    assert warnings_of(deploy(HardwareOptions(gpu="gb300", cost="roofline"))) == ()
    known = deploy(HardwareOptions())
    stranger = deploy_on(known.model, replace(known.gpu, name="x", family=None), known.options)
    assert "the mean of all GPUs" in warnings_of(stranger)[0]


def test_a_cut_down_gpu_reaches_more_of_its_peak_than_its_family():
    full, cut_down = (calibrated(load_gpu(n)).kernels["gemm_bf16"] for n in ("l40s", "rtx4090"))
    assert full.compute < cut_down.compute < 1
    assert full.bandwidth == cut_down.bandwidth


def test_measured_roofs_are_not_derated_again():
    gemm = calibrated(replace(load_gpu("h20"), name="mine", measured=True)).kernels["gemm_bf16"]
    assert (gemm.compute, gemm.bandwidth) == (1, 1)


def test_each_cost_states_its_own_measured_error():
    likely, least = accuracy(), accuracy("roofline")
    assert 0 < likely.errors.tpot < 0.2 < least.errors.tpot
    assert f"{likely.errors.tpot:.0%} in TPOT" in likely.statement_for(**NO_REUSE)
    assert f"{likely.errors.ttft:.0%} in TTFT" in likely.statement_for(**NO_REUSE)
    assert "its model left out" in likely.statement_for(**NO_REUSE)
    assert "its GPU left out" in accuracy(gpu="l40s").statement_for(**NO_REUSE)
    assert accuracy("simple").statement_for(**NO_REUSE).startswith("The simple cost")


def test_amds_gpus_are_validated():
    assert "its model left out" in accuracy(gpu="mi300x").statement_for(**NO_REUSE)


def test_a_gpu_far_below_its_familys_peak_is_not_slowed_by_its_power_limit():
    scales = {n: calibrated(load_gpu(n)).engine.compute_scale for n in ("h20", "h100", "h200")}
    assert scales["h20"] == 1 < scales["h100"] == scales["h200"]


def test_the_error_is_that_of_like_traffic():
    errors = Errors(
        basis="rows",
        ttft=0.2,
        tpot=0.1,
        tpot_p90=0.3,
        pd=(0.15, 0.4),
        reuse=ReuseErrors(basis="agent runs", ttft=0.5, tpot=0.05, pd=(0.25, 0.6)),
        max_context_tokens=1,
        max_batch=1,
    )
    found = Accuracy("It is", errors, 1, ())
    cases = [(reuse, pd) for reuse in (False, True) for pd in (False, True)]
    margins = [tuple(found.margin(*case)) for case in cases]
    assert margins == [(0.2, 0.1), (0.4, 0.15), (0.5, 0.05), (0.6, 0.25)]
    start = "It is off by a median of "
    assert [found.statement_for(reuse, not pd, pd).removeprefix(start) for reuse, pd in cases] == [
        "10% in TPOT and 20% in TTFT, on rows.",
        "15% in TPOT and 40% in TTFT under PD, on rows.",
        "5% in TPOT and 50% in TTFT, on agent runs.",
        "25% in TPOT and 60% in TTFT under PD, on agent runs.",
    ]


def test_a_version_1_profile_gets_none_of_the_later_overheads(tmp_path):
    engine = {"hand_over_s": 0.12, "pipeline_steps": 1.2}
    kernels = {"experts_unpacked": {"compute": 0.3}}
    fields = {"version": 1, "gpu": "h100", "engine": engine, "kernels": kernels}
    (tmp_path / "p.json").write_text(json.dumps(fields))
    profile = load_profile(load_gpu("h100"), str(tmp_path / "p.json"))
    assert profile.run_by(engine_rules("sglang")).engine == Overheads(
        **engine, graph_tokens=engine_rules("sglang").graph_tokens or 0
    )
    assert profile.kernels["experts_unpacked_mxfp4"].compute == 0.3  # it covered MXFP4 too


def test_a_run_outside_the_validated_range_is_warned_of():
    assert accuracy().notices(100_000, 256) == []
    assert "a context of 900,000 tokens" in str(accuracy().notices(900_000, 256)[0])
    assert "a batch of 50,000" in str(accuracy().notices(1000, 50_000)[0])
    assert "context parallelism" in str(accuracy(cp=2).notices(1000, 1)[0])
    assert "KDA layers" in str(accuracy(model="kimi-linear-48b-a3b").notices(1000, 1)[0])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"version": 4}, "version 4"),
        ({"gpu": "h20", "engine": {"step_s": -1}}, "step_s"),
        ({"gpu": "h20", "engine": {}, "kernels": {"gemm": {}}}, "'gemm'"),
        ({"format": "kvreplay-probe"}, "not a valid profile"),
    ],
)
def test_a_bad_profile_is_refused(tmp_path, fields, message):
    (tmp_path / "p.json").write_text(json.dumps(fields))
    with pytest.raises(DataError, match=f"p.json.*{message}"):
        accuracy(str(tmp_path / "p.json"))
