"""A vision encoder's memory and time, worked by hand for Gemma 3."""

import json
from dataclasses import replace

import pytest

import kvreplay
from kvreplay.cost.catalogue.lookup import load_model
from kvreplay.cost.catalogue.model_file import file_of
from kvreplay.trace.model import PICTURE_COLUMNS

GEMMA = {"model": "gemma-3-27b", "gpu": "h100", "gpus": 1, "tp": 1, "layout": "colocated"}
WEIGHTS = 27 * 1152 * (4 * 1152 + 2 * 4304)
PICTURE_FLOPS = 4096 * (2 * WEIGHTS + 4 * 27 * 1152 * 4096)


def asked(second, url):
    content = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "a" * 400},
    ]
    usage = {"prompt_tokens": 256 + 112, "completion_tokens": 2}
    return {
        "timestamp": 1760000000 + second,
        "messages": [{"role": "user", "content": content}],
        "usage": usage,
    }


def test_a_picture_takes_its_passes_unless_it_is_cached(cli, tmp_path):
    trace = kvreplay.read_trace([asked(0, "cat"), asked(9, "cat"), asked(18, "dog")])
    tokens, options = trace.picture_tokens[0], GEMMA | {"cost": "roofline", "hit_rule": "prefix"}
    assert (trace.pictures.tolist(), tokens) == ([1, 1, 1], pytest.approx(256, abs=4))
    blind = kvreplay.run(replace(trace, picture_tokens=None), **options)
    seeing = kvreplay.run(trace, **options)
    more_ms = seeing.latencies["colocated"]["ttft_ms"] - blind.latencies["colocated"]["ttft_ms"]
    encoder_ms = 1e3 * PICTURE_FLOPS * tokens / 256 / 989e12
    assert more_ms.to_list() == pytest.approx([encoder_ms, 0, encoder_ms], rel=2e-3)
    more_s = seeing.requests["prefill_s"] - blind.requests["prefill_s"]
    assert (1e3 * more_s).to_list() == pytest.approx(more_ms.to_list())
    assert "pictures_not_validated" in [each.code for each in seeing.summary.notices]


@pytest.mark.parametrize("name", ["t.parquet", "t.jsonl"])
def test_convert_keeps_pictures(cli, tmp_path, name):
    (source := tmp_path / "log.jsonl").write_text(json.dumps(asked(0, "cat")))
    cli("convert", source, "--out", tmp_path / name)
    before, after = (kvreplay.read_trace(each).columns() for each in (source, tmp_path / name))
    assert [after[n][0] for n in PICTURE_COLUMNS] == [before[n][0] for n in PICTURE_COLUMNS]


def test_the_encoders_weights_leave_less_room(tmp_path):
    fields = file_of(load_model("gemma-3-27b"))
    (blind := tmp_path / "blind.json").write_text(json.dumps(fields | {"vision": None}))
    rooms = [
        kvreplay.run([asked(0, "cat")], **GEMMA | {"model": model}).summary.caches[0].capacity_bytes
        for model in (blind, "gemma-3-27b")
    ]
    assert rooms[0] - rooms[1] == pytest.approx(2 * WEIGHTS, rel=0.01)
