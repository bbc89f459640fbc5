"""No command replaces a user's file, and none leaves a part of its own behind."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from kvreplay.files.outputs import write_whole

ROW = '{"timestamp":0,"input_length":600,"output_length":5}\n'
MEASURED = "model,gpu,isl,osl,concurrency,tpot_mean_ms\nllama-3.1-8b,h100,64,8,1,7\n"
PROGRAM = [sys.executable, "-m", "kvreplay"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.jsonl").write_text(ROW)
    (tmp_path / "m.csv").write_text(MEASURED)
    (tmp_path / "s.toml").write_text("traces = ['t.jsonl']\n[options]\nlayout = 'none'")
    return tmp_path


@pytest.mark.parametrize(
    ("name", "command", "change"),
    [
        ("summary.json", "run t.jsonl --layout none --out .", "--gpu h100"),
        ("report.html", "run t.jsonl --layout none --out .", "--gpu h100"),
        ("timeline.json", "run t.jsonl --gpus 1 --timeline 0s:1s --out .", "--gpu h100"),
        ("summary.json", "plan t.jsonl --gpus 1 --workers 1 --out .", "--gpu h100"),
        ("report.html", "sweep s.toml --workers 1 --out .", ""),
        ("x.jsonl", "synth --conversations 2 --out x.jsonl", "--seed 1"),
        ("x.parquet", "convert t.jsonl --out x.parquet", "--rate 3"),
        ("x.jsonl.gz", "convert t.jsonl --out x.jsonl.gz", "t.jsonl --copies keep --merge append"),
        ("profile.json", "calibrate m.csv", ""),
        ("x.svg", "roofline threshold --plot x.svg", "--gpu h100"),
    ],
)
def test_a_users_file_stays_unless_forced_and_our_own_is_replaced(
    cli, folder, name, command, change
):
    (folder / name).write_text(ROW)
    before = sorted(path for path in folder.iterdir() if path.is_file())
    refused = cli(*command.split())
    assert (refused.status, (folder / name).read_text()) == (2, ROW)
    assert f"{name}, which is not known to be kvreplay's own" in refused.err
    assert sorted(path for path in folder.iterdir() if path.is_file()) == before
    assert cli(*command.split(), "--force").status == 0
    assert (folder / name).read_bytes() != ROW.encode()
    # JSONL is for other programs too, and has no place for a mark.
    assert cli(*command.split(), *change.split()).status == (2 if ".jsonl" in name else 0)


@pytest.mark.parametrize("name", ["x.png", "x.svg", "x.parquet"])
def test_our_own_file_is_known_wherever_it_is_copied(cli, folder, name):
    command = (
        ["convert", "t.jsonl", "--out"]
        if "parquet" in name
        else ["roofline", "threshold", "--plot"]
    )
    cli(*command, name)
    copy = Path(shutil.copy(name, f"copy-{name}"))
    change = ["--rate", "3"] if "parquet" in name else ["--gpu", "h100"]
    assert cli(*command, copy, *change).status == 0
    assert copy.read_bytes() != Path(name).read_bytes()


def test_force_never_replaces_an_input(cli, folder):
    assert cli("convert", "t.jsonl", "--rate", 3, "--out", "t.jsonl", "--force").status == 2
    assert (folder / "t.jsonl").read_text() == ROW


def test_an_empty_file_or_one_with_the_same_bytes_is_no_loss(cli, folder):
    for content in ("", ROW):
        (folder / "x.jsonl").write_text(content)
        assert cli("convert", "t.jsonl", "--out", "x.jsonl").status == 0


def test_drawing_again_keeps_a_users_page(cli, folder):
    cli("run", "t.jsonl", "--layout", "none", "--out", "out")
    (folder / "out/report.html").write_text("<p>mine</p>")
    assert cli("report", "out").status == 2
    assert (folder / "out/report.html").read_text() == "<p>mine</p>"
    assert cli("report", "out", "--force").status == 0
    assert "Computed by kvreplay" in (folder / "out/report.html").read_text("utf-8")


def test_sigterm_removes_an_unfinished_output(folder):
    words = ["synth", "--conversations", "300000", "--out", "big/x.jsonl.gz"]
    with subprocess.Popen([*PROGRAM, *words]) as process:
        while not list(folder.glob("big/.*partial*")):
            assert process.poll() is None
            time.sleep(0.01)
        process.terminate()
    assert (process.returncode, os.listdir("big")) == (128 + signal.SIGTERM, [])


def test_a_later_run_clears_what_a_kill_left(cli, folder):
    (folder / "out/.partial.abc/new").mkdir(parents=True)
    (folder / "out/.partial.mine/notes").mkdir(parents=True)
    (folder / "out/.0123abcd.partial.x[1].txt").write_text("half")
    cli("run", "t.jsonl", "--layout", "none", "--out", "out")
    write_whole(folder / "out/x[1].txt", "whole")
    assert [path.name for path in folder.glob("out/.*")] == [".partial.mine"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_a_growth_that_cannot_fit_is_refused_at_once(root):
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))

    words = ["run", root / "traces/w600.jsonl", "--growth", "50000"]
    done = subprocess.run([*PROGRAM, *words], preexec_fn=limit, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert done.stderr.startswith(
        "error: --growth 50000 gives about 60,800,000 requests, which take at least 21.28 GB of "
        "memory; there are 1.074 GB."
    )
