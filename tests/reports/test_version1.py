"""What version 1 saved must always open. Never write the files in version1/ again."""

import shutil
from pathlib import Path

import pytest

import kvreplay
from reports.folders import Page, summary_in

FROZEN = Path(__file__).with_name("version1")
HEADLINES = {
    "run": "p90 end to end is 542 ms against 626 ms",
    "curve": "939.5 MB of cache",
    "plan": "2 × h100 is enough",
    "sweep": "The best SLO attainment is 100.0%",
}


@pytest.mark.parametrize("kind", HEADLINES)
def test_a_saved_folder_is_drawn(cli, tmp_path, no_charts, kind):
    folder = shutil.copytree(FROZEN / kind, tmp_path / kind)
    assert summary_in(folder)["schema_version"] == 1
    assert cli("report", folder).status == 0
    page = Page(folder)
    assert HEADLINES[kind] in page.texts("header")[0]
    assert page.texts("code")[0].startswith(f"kvreplay {kind} ")


def test_a_sweep_file_gives_the_same_points():
    now = kvreplay.sweep(FROZEN / "sweep.toml", workers=1).to_dict()["rows"]
    then = summary_in(FROZEN / "sweep")["rows"]
    exact = ("point", "options", "layout", "requests", "ceiling_hit_rate")
    assert [[row[key] for key in exact] for row in now] == [
        [row[key] for key in exact] for row in then
    ]
