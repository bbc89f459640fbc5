"""`kvreplay report`: the page comes from the folder alone, and a bad folder is named as such."""

import json
import shutil
from io import BytesIO

import polars as pl
import pytest

import kvreplay
from reports.folders import SMALL, Page, contents, summary_in


@pytest.fixture
def folder(run_folder, tmp_path):
    return shutil.copytree(run_folder, tmp_path / "moved [1]*")


def test_a_moved_folder_gives_the_same_page(cli, run_folder, folder):
    (folder / "report.html").unlink()
    assert cli("report", folder) == (0, f"{folder / 'report.html'}\n", "")
    assert contents(folder) == contents(run_folder)


def edit_summary(change):
    def edit(folder):
        figures = summary_in(folder)
        change(figures)
        (folder / "summary.json").write_text(json.dumps(figures))

    return edit


def rewrite(name, change=lambda frame: frame, **metadata):
    def edit(folder):
        content = (folder / name).read_bytes()
        kept, frame = pl.read_parquet_metadata(BytesIO(content)), pl.read_parquet(BytesIO(content))
        kept = {key: value for key, value in kept.items() if key.startswith("kvreplay.")}
        kept |= {f"kvreplay.{key}": value for key, value in metadata.items()}
        with (folder / name).open("wb") as file:
            change(frame).write_parquet(file, metadata=kept)

    return edit


def cut(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:300])


def scribble(folder):
    content = (folder / "latencies.parquet").read_bytes()
    (folder / "latencies.parquet").write_bytes(content[:4] + b"\xff" * 900 + content[904:])


FAULTS = {
    "it has no summary.json": lambda folder: (folder / "summary.json").unlink(),
    "summary.json is damaged: it is not JSON": cut("summary.json"),
    "expected a JSON object": lambda folder: (folder / "summary.json").write_text("[]"),
    "was not saved by kvreplay": edit_summary(lambda figures: figures.pop("schema_version")),
    "summary.json has schema_version 2, and this kvreplay reads up to 1. Upgrade": edit_summary(
        lambda figures: figures.update(schema_version=2, serving=None)
    ),
    "a run, compare, curve, plan, frontier, sweep or diff": edit_summary(
        lambda figures: figures.pop("serving")
    ),
    "$.trace.requests": edit_summary(lambda figures: figures["trace"].update(requests="many")),
    "does not belong with": edit_summary(lambda figures: figures["settings"].update(gpus=4)),
    "latencies.parquet is missing": lambda folder: (folder / "latencies.parquet").unlink(),
    "requests.parquet is damaged": cut("requests.parquet"),
    "latencies.parquet is damaged": scribble,
    "curve.parquet is damaged": rewrite("curve.parquet", lambda frame: frame.drop("hit_rate")),
    "curve.parquet has schema_version 7": rewrite("curve.parquet", schema_version="7"),
    "cannot be drawn": rewrite("latencies.parquet", lambda frame: frame.clear()),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_damaged_or_newer_folder_gets_a_clear_error(cli, folder, no_charts, message):
    FAULTS[message](folder)
    before = contents(folder)
    outcome = cli("report", folder)
    assert (outcome.status, outcome.out, contents(folder)) == (1, "", before)
    assert outcome.err.startswith(f"error: {folder}")
    assert message in outcome.err


def test_saving_again_mends_a_damaged_folder(run_result, folder, no_charts):
    cut("requests.parquet")(folder)
    cut("summary.json")(folder)
    kvreplay.save(run_result, folder)
    assert summary_in(folder) == run_result.to_dict()


def test_a_missing_folder_is_named(cli, tmp_path):
    outcome = cli("report", tmp_path / "absent")
    assert (outcome.status, contents(tmp_path)) == (1, {})
    assert "absent: no such folder" in outcome.err


def test_a_table_from_another_run_is_not_drawn(cli, chat_trace, run_folder, tmp_path, no_charts):
    for layout, status in (("none", 0), ("colocated", 1)):
        kvreplay.save(kvreplay.run(chat_trace, **SMALL, layout=layout), tmp_path)
        shutil.copy(run_folder / "latencies.parquet", tmp_path)
        assert cli("report", tmp_path).status == status
        assert "1p2d" not in Page(tmp_path).text
