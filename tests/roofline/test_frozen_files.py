"""Files that users have stored must always open. Add to frozen/; never change what is there."""

from pathlib import Path

import pytest

from kvreplay.cost.catalogue.lookup import load_gpu, load_model
from kvreplay.fit.calibration.inputs import read_inputs
from kvreplay.report.terminal.catalogue import model_summary
from kvreplay.roofline.model import step

FROZEN = Path(__file__).parent / "frozen"


@pytest.mark.parametrize(
    ("name", "kv_bytes", "indexer_bytes"),
    [("model-v1.toml", 2 * 2 * 16 * 2, 0), ("model-v1.json", 2 * (32 + 8) * 2, 2 * 16)],
)
def test_version_1_model_files_open_and_are_costed(name, kv_bytes, indexer_bytes):
    summary = model_summary(load_model(FROZEN / name))
    assert summary["kv_bytes_per_token"] == kv_bytes
    assert summary["indexer_bytes_per_token"] == indexer_bytes
    sheet = step(model=str(FROZEN / name), gpu=str(FROZEN / "gpu-v1.toml"))
    assert sheet.tables["step"]["seconds"].min() > 0


def test_a_version_1_gpu_file_opens():
    gpu = load_gpu(FROZEN / "gpu-v1.toml")
    assert [gpu.ridge(dtype) for dtype in ("bf16", "fp8", "nvfp4")] == [50, 100, 200]


def test_a_version_1_probe_file_opens():
    probe = read_inputs([FROZEN / "probe-v1.json"]).probes[0]
    assert [timing.status for timing in probe.operations] == ["ok", "ok", "skipped"]
    assert probe.gpu.ridge() == pytest.approx(probe.ridge)
