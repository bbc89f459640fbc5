"""The charts of `kvreplay compare`."""

import numpy as np
import polars as pl

from kvreplay.files.saved import REQUESTS
from kvreplay.fit.compare.summary import CompareSummary
from kvreplay.report.charts.theme import BLUE, INK
from kvreplay.report.files.folder import Saved
from kvreplay.report.html import plots
from kvreplay.report.html.chart_data import log_cells
from kvreplay.report.html.parts import Charts, Figure, Key
from kvreplay.report.sections.compare import EACH_REQUEST, METRIC_NAMES, SPREADS, figure
from kvreplay.words.formatting import capitalized, counted

_SHARES = np.linspace(0, 1, 101)


def compare_charts(summary: CompareSummary, saved: Saved) -> dict[str, Charts]:
    requests = saved.table(REQUESTS).filter(~pl.col("warmup"))
    pairs = {
        metric: requests.select(observed=f"observed_{metric}", predicted=f"predicted_{metric}")
        .drop_nulls()
        .cast(pl.Float64)
        .select(pl.all().clip(lower_bound=1 if metric == "cached_tokens" else 1e-3))
        for metric in summary.metrics.known()
    }
    spreads = "A plan rests on these: the share of requests within each value."
    each = "A request on the dashed line was predicted exactly; one above it, too high."
    return {
        SPREADS: Charts([_spread_figure(*pair) for pair in pairs.items()], spreads),
        EACH_REQUEST: Charts([_request_figure(*pair) for pair in pairs.items()], each),
    }


def _axis(title: str | None, metric: str, pair: pl.DataFrame) -> plots.Axis:
    values = pair.to_numpy()
    labels = plots.NUMBER if metric == "cached_tokens" else plots.MILLISECONDS
    return plots.log_axis(title, [values.min(), values.max()], labels)


def _title(metric: str) -> str:
    return capitalized(METRIC_NAMES[metric])


def _caption(metric: str) -> str:
    return "No hit is drawn as 1 token." if metric == "cached_tokens" else ""


def _spread_figure(metric: str, pair: pl.DataFrame) -> Figure:
    series = [
        plots.Series(side, color, np.quantile(pair[side], _SHARES).tolist(), _SHARES.tolist())
        for side, color in (("predicted", BLUE), ("observed", INK))
    ]
    lines = plots.lines(series, _axis(None, metric, pair), plots.share_axis("Requests"))
    return Figure(_title(metric), plots.panel(lines), plots.line_keys(series), _caption(metric))


def _request_figure(metric: str, pair: pl.DataFrame) -> Figure:
    x, y = (_axis(title, metric, pair) for title in ("Observed", "Predicted"))
    cells = log_cells(pair["observed"].to_numpy(), pair["predicted"].to_numpy())
    points = [
        cell
        | {
            "color": BLUE,
            "tip": f"{counted(cell['count'], 'request')}: {figure(metric, cell['x'])} observed, "
            f"{figure(metric, cell['y'])} predicted",
        }
        for cell in cells.to_dicts()
    ]
    ends = x["scale"].domain
    exact = plots.lines([plots.Series("exact", INK, ends, ends)], x, y, strokeDash=[4, 3])
    chart = plots.panel(exact, plots.counted_dots(points, x, y))
    keys = [Key("requests; a larger dot is more", BLUE, "dot"), Key("exact", INK, "dash")]
    return Figure(_title(metric), chart, keys, _caption(metric))
