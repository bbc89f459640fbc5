import csv
import io

import altair as alt
import polars as pl
import pytest

from kvreplay.errors import UsageError
from kvreplay.report.charts.theme import save_chart
from kvreplay.report.files.csv import to_csv


def cells(frame):
    return list(csv.reader(io.StringIO(to_csv(frame), newline="")))


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", " =1", "\uff1d1"])
@pytest.mark.parametrize("kind", [pl.String, pl.Categorical])
def test_text_cannot_become_a_formula_in_a_cell_or_a_header(text, kind):
    frame = pl.DataFrame([pl.Series(text, [text], dtype=kind), pl.Series("list", [[text, "b"]])])
    assert cells(frame) == [["'" + text, "list"], ["'" + text, f"'{text} b"]]


def test_numbers_and_plain_text_are_untouched():
    frame = pl.DataFrame({"a": [-1.5, None], "b": [-2, 3], "c": ['x=1,"y"\nz', None]})
    assert cells(frame) == [["a", "b", "c"], ["-1.5", "-2", 'x=1,"y"\nz'], ["", "3", ""]]


def test_a_chart_is_saved_in_the_format_that_its_name_gives(tmp_path):
    chart = alt.Chart(pl.DataFrame({"x": range(6000)}), title="<b>").mark_bar().encode(x="sum(x)")
    save_chart(chart, tmp_path / "a.PNG")
    save_chart(chart, tmp_path / "a.svg")
    with pytest.raises(UsageError, match=r"\.png or \.svg"):
        save_chart(chart, tmp_path / "a.pdf")
    assert (tmp_path / "a.PNG").read_bytes().startswith(b"\x89PNG")
    assert "&lt;b&gt;" in (tmp_path / "a.svg").read_text()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.PNG", "a.svg"]
