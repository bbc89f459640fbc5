import io
import itertools
import json
import sys
from unittest.mock import MagicMock

import numpy as np
import polars as pl
import pytest

from kvreplay.cost.catalogue.lookup import load_gpu
from kvreplay.errors import DataError, DeploymentError
from kvreplay.fit.calibration.inputs import read_inputs
from kvreplay.probe import measure as measuring, operations, timer
from kvreplay.probe.measure import measure, open_backend
from kvreplay.probe.numpy_backend import NumpyBackend
from kvreplay.probe.operations import Sizes
from kvreplay.probe.options import ProbeOptions
from kvreplay.report.charts.probe import probe_plot
from kvreplay.report.charts.theme import themed

TINY = Sizes((64, 48), (16, 32), 24, 20, ((8, 40),), gated_m=(4, 16), tokens=6, head_dim=16)
PATIENT = ProbeOptions(repeats=3, time_limit="1h")


class Steady(NumpyBackend):
    """Real results, and times from a script."""

    def __init__(self, *times_s):
        super().__init__()
        self.times_s = itertools.cycle(times_s or [1e-3])

    def seconds(self, call):
        call()
        return next(self.times_s)


@pytest.fixture
def tiny(monkeypatch):
    monkeypatch.setattr(measuring, "CPU_SIZES", TINY)
    monkeypatch.setattr(measuring.host, "load_share", lambda: 0.0)


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="needs the torch extra, which is not installed")


def of_kind(probe, kind):
    return [timing for timing in probe.operations if timing.kind == kind]


def test_numpy_gets_every_operation_right():
    probe = measure(NumpyBackend(), TINY, PATIENT)
    assert {(t.status, t.checked) for t in probe.operations} == {("ok", 1)}
    assert 0 < max(t.max_error for t in probe.operations) < 1e-5
    assert [t.shape["m"] for t in of_kind(probe, "weights")] == [2**n for n in range(10)]


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
def test_torch_gets_every_operation_right_on_its_cpu_device(torch, dtype):
    backend = open_backend(ProbeOptions(backend="torch", dtype=dtype))
    probe = measure(backend, TINY, PATIENT)
    assert {(t.status, t.dtype) for t in probe.operations} == {("ok", dtype)}
    assert of_kind(probe, "copy")[0].bytes == 2 * backend.blank(TINY.stream).nbytes


def test_a_gpu_that_torch_does_not_see_is_refused(torch, cli):
    outcome = cli("probe", "--device", "cuda:99")
    assert outcome.status == 1
    assert f"sees {torch.cuda.device_count()} GPUs" in outcome.err


def test_a_gpu_is_timed_between_two_events_which_count_milliseconds(torch, monkeypatch):
    backend = open_backend(ProbeOptions(backend="torch"))
    backend.device = "cuda:0"
    cuda = MagicMock()
    cuda.Event.side_effect = [cuda.start, cuda.end]
    cuda.start.elapsed_time.return_value = 2.5
    monkeypatch.setattr(torch, "cuda", cuda)
    assert backend.seconds(cuda.kernel) == 0.0025
    order = [call[0] for call in cuda.method_calls if call[0] not in ("Event", "device")]
    assert order == [
        "start.record",
        "kernel",
        "end.record",
        "end.synchronize",
        "start.elapsed_time",
    ]


def test_roofs_and_shares_come_from_the_median_after_a_warm_up():
    probe = measure(Steady(9.0, 0.001, 0.040, 0.002), TINY, PATIENT)
    assert {t.seconds for t in probe.operations} == {0.002}
    gemms = [t for kind in ("square_gemm", "weights", "gated_gemm") for t in of_kind(probe, kind)]
    assert probe.flops_per_s == pytest.approx(2 * 512 * 24 * 24 / 0.002)  # not a square: weights
    assert max(t.flops / t.seconds for t in gemms) == probe.flops_per_s
    assert any("square GEMMs reached only 11%" in warning for warning in probe.warnings)
    assert probe.memory_bytes_per_s == pytest.approx(2 * 64 * 48 * 4 / 0.002)
    one_token = of_kind(probe, "weights")[0]
    assert (one_token.flops, one_token.bytes) == (2 * 24 * 24, 4 * (24 * 24 + 2 * 24))
    assert one_token.bound == "memory"
    assert one_token.roof_share == pytest.approx(one_token.bytes / (2 * 64 * 48 * 4))
    assert [t.linearity for t in of_kind(probe, "attention")] == [2**-n for n in range(6)]
    assert any("repeats of the memory roof spread" in warning for warning in probe.warnings)
    assert any("roof is too low" in warning for warning in probe.warnings)


def test_flops_are_the_useful_ones():
    assert operations.gated(3, 5, 7).flops == 4 * 3 * 5 * 7
    assert operations.attention("prefill", 2, 4, 4, 16).flops == 2 * 8 * (1 + 2 + 3 + 4) * 4 * 16
    assert operations.attention("kv_read", 2, 1, 9, 16).flops == 2 * 8 * 9 * 4 * 16


class OneValueOff(Steady):
    def gated(self, out, x, gate, up):
        super().gated(out, x, gate, up)[-1, -1] += 0.01
        return out


class Idle(Steady):
    def gated(self, out, x, gate, up):
        return out


class OutOfMemory(Steady):
    def gated(self, out, x, gate, up):
        raise MemoryError


@pytest.mark.parametrize(
    ("backend", "reason"), [(OneValueOff, "off by"), (Idle, "NaN"), (OutOfMemory, "MemoryError")]
)
def test_a_wrong_result_is_failed_and_has_no_time_and_no_point(monkeypatch, backend, reason):
    monkeypatch.setattr(timer, "_PIECE_VALUES", 100)
    probe = measure(backend(), TINY, PATIENT)
    failed = [timing for timing in probe.operations if timing.status == "failed"]
    assert failed == of_kind(probe, "gated_gemm")
    assert {(t.seconds, t.roof_share) for t in failed} == {(None, None)}
    assert reason in probe.warnings[0]
    data = [row for rows in themed(probe_plot(probe))["datasets"].values() for row in rows]
    assert {row["rate"] for row in data if row.get("kind") == "gated_gemm"} == {None}
    json.dumps(probe.to_dict(), allow_nan=False)


def test_attention_without_its_mask_fails_at_the_loosest_tolerance():
    class Unmasked(Steady):
        def attention(self, out, q, k, v):
            for token in range(q.shape[2]):
                one = np.s_[:, :, token : token + 1]
                super().attention(out[one], q[one], k, v)
            return out

    probe = measure(Unmasked(), TINY, PATIENT)
    assert min(t.max_error for t in of_kind(probe, "attention")) > max(timer.TOLERANCES.values())
    assert {t.status for t in of_kind(probe, "kv_read")} == {"ok"}


def test_a_large_result_says_how_much_of_it_was_checked(monkeypatch):
    monkeypatch.setattr(timer, "_REFERENCE_FLOPS", 2 * 128 * 24 * 24)
    monkeypatch.setattr(timer, "_PIECE_VALUES", 1000)
    weights = of_kind(measure(Steady(), TINY, PATIENT), "weights")
    assert [(t.status, t.checked) for t in weights[-3:]] == [("ok", 1), ("ok", 0.5), ("ok", 0.25)]


def test_a_wrong_kernel_sets_no_roof():
    class WrongGemm(Steady):
        def linear(self, out, x, weight):
            return super().linear(out, x, weight) * 2

    with pytest.raises(DeploymentError, match="cannot measure the compute roof"):
        measure(WrongGemm(), TINY, PATIENT)


def test_a_busy_machine_is_told(tiny, monkeypatch):
    assert not any("load average" in doubt for doubt in measuring.probe(time_limit=0).warnings)
    monkeypatch.setattr(measuring.host, "load_share", lambda: 2.0)
    assert "load average was 200%" in measuring.probe(time_limit=0).warnings[0]


def test_a_slow_kind_of_operation_does_not_get_the_others_skipped():
    class SlowAdd(Steady):
        def add(self, *arrays):
            self.times_s = itertools.chain([1e6], itertools.repeat(1e-3))
            return super().add(*arrays)

    probe = measure(SlowAdd(), TINY, PATIENT)
    assert of_kind(probe, "add")[0].seconds == 1e6
    assert {timing.status for timing in probe.operations} == {"ok"}


def test_what_passes_the_time_limit_is_skipped_and_told(tiny, cli, tmp_path):
    outcome = cli("probe", "--time-limit", "0s", "--plot", tmp_path / "probe.svg")
    assert outcome.status == 0
    assert "Raise --time-limit" in outcome.err
    lines = [line for line in outcome.out.splitlines() if line.startswith("weights")]
    assert [line.split()[-5:] for line in lines] == [["skipped", *["N/A"] * 4]] * 10
    assert "not drawn" in (tmp_path / "probe.svg").read_text()


@pytest.mark.parametrize("name", ["mine.toml", "mine.json"])
def test_the_saved_gpu_file_is_accepted_by_gpu(tiny, cli, tmp_path, name):
    probe = json.loads(cli("probe", "--json", "--save", tmp_path / name).out)
    assert load_gpu(tmp_path / name).measured
    roof = json.loads(cli("roofline", "gemm", "--gpu", tmp_path / name, "--json").out)["roof"]
    assert (roof["flops_per_s"], roof["ridge"]) == (probe["flops_per_s"], probe["ridge"])
    assert cli("roofline", "--gpu", tmp_path / name, "--model", "qwen3-0.6b").status == 0


def test_a_path_that_cannot_be_written_does_not_cost_the_measurements(tiny, cli, tmp_path):
    outcome = cli("probe", "--json", "--save", tmp_path)
    assert outcome.status == 1
    assert "cannot write" in outcome.err
    assert json.loads(outcome.out)["ridge"] > 0


def test_like_lends_links_and_the_speed_up_of_narrow_types():
    gpu = measure(Steady(), TINY, ProbeOptions(like="b200")).gpu
    assert gpu.link_bytes_per_s == 900e9
    assert gpu.fp4_flops_per_s == pytest.approx(4 * gpu.bf16_flops_per_s)
    assert gpu.bf16_flops_per_s == pytest.approx(2 * 512 * 24 * 24 / 1e-3)


def test_the_json_reads_back_and_a_newer_version_is_refused(tiny, cli, tmp_path):
    path = tmp_path / "probe.json"
    printed = cli("probe", "--json").out
    path.write_text(printed)
    assert read_inputs([path]).probes[0].to_dict() == json.loads(printed)
    path.write_text(json.dumps(json.loads(printed) | {"version": 2}))
    with pytest.raises(DataError, match="version 2"):
        read_inputs([path])


def test_the_csv_has_a_row_an_operation(tiny, cli):
    frame = pl.read_csv(io.StringIO(cli("probe", "--csv").out))
    assert frame.filter(kind="gated_gemm").select("m", "n", "k").rows() == [(4, 8, 40), (16, 8, 40)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--device", "tpu"], "expected cpu, cuda or cuda:N"),
        (["--dtype", "bf16"], "Use --backend torch"),
        (["--backend", "numpi"], "Did you mean 'numpy'"),
        (["--repeats", "1"], "--repeats"),
        (["--time-limit", "soon"], "--time-limit"),
        (["--plot", "probe.gif"], ".png or .svg"),
        (["--device", "cuda"], "kvreplay[torch]"),
    ],
)
def test_bad_usage_is_refused_before_measuring(cli, monkeypatch, arguments, message):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "kvreplay.probe.torch_backend", raising=False)
    outcome = cli("probe", *arguments)
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err


@pytest.mark.usefixtures("tiny")
def test_a_gpu_file_is_replaced_only_by_force_since_people_edit_it(cli, tmp_path):
    path = tmp_path / "mine.toml"
    assert cli("probe", "--save", path).status == 0
    path.write_text(edited := path.read_text() + "# measured on the old host\n")
    assert (cli("probe", "--save", path).status, path.read_text()) == (2, edited)
    assert cli("probe", "--save", path, "--force").status == 0
    assert "old host" not in path.read_text()
