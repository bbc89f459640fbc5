"""Measurements and kernel timings, as people save them, give the clean file's rows."""

import gzip
import json
import re

import pytest
from msgspec.structs import replace

import kvreplay
from kvreplay.errors import DataError
from kvreplay.fit.calibration.inputs import read_inputs
from kvreplay.roofline.measured import read_measurements

MEASUREMENTS = (
    "model,gpu,mode,attn_dp,concurrency,isl,osl,ttft_mean_ms,tpot_mean_ms\n"
    "qwen3-8b,h100,colocated,false,1,4096,16,,14.25\n"
    "qwen3-8b,h100,colocated,true,2,4096,16,90.5,22.125\n"
)
TIMINGS = "kernel,m,n,k,latency_us,name\na,1,4096,16,,up\na,2,4096,16,22.125,up\nb,2,8,16,1.5,x\n"


def continental(text):
    return text.replace(",", ";").replace(".", ",")


WAYS = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "decimal commas": continental,
    "points for thousands": lambda text: continental(text).replace("4096", "4.096"),
    "commas for thousands": lambda text: text.replace("4096", '"4,096"'),
    "exponents": lambda text: text.replace("4096", "4.096e3").replace(",2,", ",2e0,"),
    "upper case": lambda text: re.sub(r"\A.*|colocated|false", lambda m: m[0].upper(), text),
    "spaces in names": lambda text: re.sub("_([mu]s)", r" (\1)", text).replace("_", " "),
    "titles": lambda text: "sep=,\n[draft] Runs, May\n,,\n" + text,
    "empty rows": lambda text: text.replace("\n", "\n\n,,,\n"),
    "n/a": lambda text: text.replace(",,", ",n/a,"),
    "dashes": lambda text: text.replace(",,", ",-,"),
    "yes and no": lambda text: text.replace("true", "Yes").replace("false", "no"),
    "trailing delimiter": lambda text: text.replace("\n", ",\n"),
    "joined": lambda text: text.replace("\n", "\n" + text.partition("\n")[0] + "\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "latin-1": lambda text: ("Résumé\n" + text).encode("latin-1"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.fixture
def save(tmp_path):
    def write(content):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def measurements(path):
    inputs = read_inputs([path])
    return [replace(row, id="") for row in inputs.rows], inputs.warnings


@pytest.mark.parametrize("way", WAYS)
def test_measurements(save, way):
    clean = measurements(save(MEASUREMENTS))
    assert [(row.isl, row.tpot_mean_ms) for row in clean[0]] == [(4096, 14.25), (4096, 22.125)]
    assert measurements(save(WAYS[way](MEASUREMENTS))) == clean


@pytest.mark.parametrize("way", WAYS)
def test_timings(save, way):
    clean = read_measurements(save(TIMINGS))
    assert [row.seconds for row in clean[0]] == pytest.approx([None, 22.125e-6, 1.5e-6])
    assert read_measurements(save(WAYS[way](TIMINGS))) == clean


def test_a_row_of_totals_is_refused(save):
    with pytest.raises(kvreplay.DataError, match="line 5: this is a row of totals"):
        read_measurements(save(TIMINGS + "Total,5,8200,48,23.625,\n"))


def test_a_number_style_that_no_row_shows_is_warned_of(cli, save):
    path = save("m;n;k;latency_us\n1;8;8;1,074\n")
    assert "no row shows whether '1,074'" in cli("roofline", "gemm", "--measured", path).err
    path = save("model;gpu;isl;osl;tpot_mean_ms\nqwen3-8b;h100;1.024;16;8\n")
    assert "no row shows whether '1.024'" in str(read_inputs([path]).warnings[0])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (",1,", ",1.5,", "line 2: concurrency: expected a whole number from 1 up to 1,07"),
        (",1,", ",80e9,", "line 2: concurrency: expected a whole number from 1 up to 1,07"),
        ("true", "maybe", "line 3: attn_dp: expected true or false, got 'maybe'"),
        ("90.5", "-3", "line 3: ttft_mean_ms: expected a finite number from 0 up to"),
        ("4096", "n/a", "line 2: isl: expected a finite number from 1"),
        ("mode,", "GPU,", "line 1: the header repeats gpu"),
        ("model,", "a title\n" * 101 + "model,", "at most 100 lines may be above the header"),
    ],
)
def test_a_bad_value_is_told_in_plain_words(save, old, new, message):
    with pytest.raises(DataError, match=re.escape(message)):
        read_inputs([save(MEASUREMENTS.replace(old, new))])


def test_a_benchmarks_json_is_opened_and_checked_in_the_same_way(save):
    result = {"completed": 1, "total_input_tokens": 8, "total_output_tokens": 8, "mean_tpot_ms": 5}
    options = {"model": "qwen3-8b", "gpu": "h100", "tp": 1}
    assert read_inputs([save(json.dumps(result).encode("utf-16"))], options).rows[0].isl == 8
    with pytest.raises(DataError, match="line 1: tpot_mean_ms: expected a finite number"):
        read_inputs([save(json.dumps(result | {"mean_tpot_ms": "x"}))], options)


def test_an_engine_may_have_a_version_and_an_unknown_one_is_named(cli, save):
    def validated(engine):
        header = "model,gpu,concurrency,isl,osl,ttft_mean_ms,engine\n"
        outcome = cli("validate", save(f"{header}qwen3-8b,h100,4,128,16,40,{engine}\n"), "--json")
        summary = json.loads(outcome.out)
        return summary["metrics"], summary["warnings"]

    assert validated("vLLM 0.9") == validated("vllm")
    assert validated("SGLang v0.4.6") == validated("sglang") != validated("vllm")
    assert re.search("'vlm 0.9' is unknown.*Did you mean 'vllm'", validated("vlm 0.9")[1][0])
