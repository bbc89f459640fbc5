import io
import json
import subprocess
import sys

import polars as pl
import pytest

COMMANDS = [[], ["decode"], ["prefill"], ["threshold"], ["step"], ["attention"], ["gemm"]]


@pytest.mark.parametrize("command", COMMANDS, ids=str)
def test_each_command_gives_a_table_json_csv_and_a_plot(cli, tmp_path, command):
    text = cli("roofline", *command, "--gpu", "h100", "--plot", tmp_path / "plot.svg")
    assert text.status == 0
    assert "989 TFLOP/s" in text.out
    drawing = (tmp_path / "plot.svg").read_text()
    assert "h100" in drawing
    assert "NaN" not in drawing

    answer = json.loads(cli("roofline", *command, "--json").out)
    assert (answer["schema_version"], answer["roof"]["ridge"]) == (1, 37)
    tables = [value for key, value in answer.items() if key != "warnings" and type(value) is list]
    rows = [row for table in tables for row in table]
    frame = pl.read_csv(io.StringIO(cli("roofline", *command, "--csv").out))
    for row, cells in zip(rows, frame.to_dicts(), strict=True):
        assert {name: cells[name] for name in row} == row


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gpu", "h100", "decode"], "put --gpu after `decode`"),
        (["gemm", "--json", "--csv"], "choose one"),
        (["step", "--plot", "step.pdf"], ".png or .svg"),
        (["gemm", "--gpu", "b2000"], "Did you mean 'b200'"),
    ],
)
def test_bad_usage_prints_no_answer(cli, arguments, message):
    outcome = cli("roofline", *arguments)
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err


def test_names_from_a_file_stay_text(cli, tmp_path):
    times = tmp_path / "times.csv"
    times.write_text("kernel,name,m,n,k,seconds\n=cmd\x1b[2J,<script>[red]\x07,1,8,8,1\n")
    arguments = ("roofline", "gemm", "--measured", times)
    text = cli(*arguments, "--plot", tmp_path / "plot.svg").out
    assert "\x1b" not in text
    assert "<script>[red]" in text
    assert "<script>" not in (tmp_path / "plot.svg").read_text()
    assert "'=cmd" in cli(*arguments, "--csv").out


def test_help_loads_nothing_heavy():
    code = (
        "import sys, kvreplay.cli.roofline, kvreplay.cli.probe\n"
        "print(*{'numpy', 'polars', 'altair', 'rich', 'torch'} & set(sys.modules), end='')"
    )
    assert subprocess.check_output([sys.executable, "-c", code]) == b""
