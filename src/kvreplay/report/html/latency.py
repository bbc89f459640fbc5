"""A run's charts of latency: how it is spread, and how load moves over time."""

from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from kvreplay.arrays import Floats
from kvreplay.evaluate.summary import Serving, Summary, merit
from kvreplay.report.charts.theme import BLUE, GREEN, GREY, INK, ORANGE
from kvreplay.report.html import plots
from kvreplay.report.html.chart_data import mean_open, quantiles, time_edges
from kvreplay.report.html.parts import Charts, Figure, Key
from kvreplay.report.sections.run_tables import leading
from kvreplay.report.sections.stated import Stated
from kvreplay.words.formatting import amount, duration, latency

LATENCY_COLUMNS = (
    *("layout", "measured", "sent_s", "rejected", "met_slo"),
    *("queue_ms", "ttft_ms", "tpot_ms", "e2e_ms"),
)


def _featured(layouts: Sequence[Serving]) -> dict[str, str]:
    """The colours of the best layout of each kind, the best first."""
    colors: dict[str, str] = {}
    for layout in sorted(layouts, key=merit):
        is_conditional = layout.layout.endswith("conditional")
        color = BLUE if len(layout.pools) == 1 else GREEN if is_conditional else ORANGE
        if color not in colors.values():
            colors[layout.layout] = color
    return colors


def latency_charts(summary: Summary, layouts: list[Serving], latencies: pl.DataFrame) -> Charts:
    slo, colors = Stated.of(summary.settings).slo, _featured(layouts)
    names = [*colors, *(layout.layout for layout in layouts if layout.layout not in colors)]
    spreads: dict[str, list[plots.Series]] = {"ttft": [], "tpot": []}
    for name in names:
        rows = latencies.filter(pl.col("layout") == name, "measured")
        label, color = (name, colors[name]) if name in colors else ("other splits", plots.PALE)
        for measure, series in spreads.items():
            times_ms = rows[f"{measure}_ms"].drop_nulls().to_numpy()
            found = quantiles(times_ms).filter(pl.col("value") > 0)
            if found.height:
                x, y = found["value"].to_list(), found["share"].to_list()
                series.append(plots.Series(label, color, x, y))
    titles = {"ttft": "Time to first token (TTFT)", "tpot": "Time for each later token (TPOT)"}
    figures = [
        _distribution(titles[measure], series, 1000 * getattr(slo, f"{measure}_s"))
        for measure, series in spreads.items()
        if series
    ]
    return Charts(figures)


def _distribution(title: str, series: list[plots.Series], limit_ms: float) -> Figure:
    ends = [end for each in series for end in (each.x[0], each.x[-1])]
    # A limit far beyond the lines would squeeze them into a corner.
    limits = [limit_ms] if limit_ms <= 100 * max(ends) else []
    x = plots.log_axis(None, ends + limits, plots.MILLISECONDS)
    y = plots.share_axis("Requests within this time")
    layers = [*(plots.limit(limit, x) for limit in limits), plots.lines(series, x, y)]
    keys = [Key(f"SLO, {latency(limit)}", INK, "dash") for limit in limits]
    return Figure(title, plots.panel(*layers), [*plots.line_keys(series), *keys])


def load_charts(summary: Summary, layouts: list[Serving], latencies: pl.DataFrame) -> Charts:
    # Lines over time cross so often that two are enough: the best colocated and the best split.
    colors = _featured(leading(layouts, 2))
    runs = {name: latencies.filter(pl.col("layout") == name) for name in colors}
    last_s = (pl.col("sent_s") + pl.col("e2e_ms").fill_null(0) / 1000).max()
    edges = time_edges(max(run.select(last_s).item() for run in runs.values()))

    def over_time(measure: Callable[[pl.DataFrame, Floats], Floats]) -> list[plots.Series]:
        return [
            plots.steps(name, colors[name], edges, measure(run, edges))
            for name, run in runs.items()
        ]

    arrivals, in_flight, waiting = over_time(_arrivals), over_time(_in_flight), over_time(_waiting)
    if all(each.y == arrivals[0].y for each in arrivals):  # they differ in a closed loop
        arrivals = [arrivals[0]._replace(label="every layout", color=GREY)]
    peak_rate, peak_open, peak_waiting = (
        amount(round(plots.peak(series[:1]), 3)) for series in (arrivals, in_flight, waiting)
    )
    finding = (
        f"Averaged over {duration(float(edges[1]))}, arrivals peak at {peak_rate} a second. "
        f"With {next(iter(colors))}, requests in flight peak at {peak_open}, and those waiting in "
        f"a queue at {peak_waiting}."
    )
    if min(layouts, key=merit).overloaded:
        finding += " Its queue keeps growing: a longer trace would show longer waits."
    if summary.trace.measured_requests < summary.trace.requests:
        finding += " These charts include the warm-up."
    # Each axis reaches some way up, so that a trifle does not fill its chart.
    figures = [
        plots.time_figure("Requests arriving a second", arrivals, 0.0),
        plots.time_figure("Requests in flight", in_flight, 1.0),
        plots.time_figure("Requests waiting in a queue", waiting, 1.0),
        plots.time_figure("Arrivals that miss the SLO", over_time(_missing), 0.1, plots.SHARE),
    ]
    return Charts(figures, finding)


def fleet_charts(layouts: list[Serving]) -> Charts:
    figures = []
    for layout in leading(layouts, 2):
        for pool in filter(lambda pool: pool.replicas_over_time, layout.pools):
            times_s, serving, on = map(np.array, zip(*pool.replicas_over_time, strict=True))
            edges = np.append(times_s, max(times_s[-1], layout.duration_s))
            series = [
                plots.steps("serving", BLUE, edges, serving),
                plots.steps("with those starting or draining", plots.PALE, edges, on),
            ]
            role = f" {pool.role}" if len(layout.pools) > 1 else ""
            figures.append(plots.time_figure(f"Replicas of {layout.layout}{role}", series, 2.0))
    return Charts(figures)


def _arrivals(run: pl.DataFrame, edges: Floats) -> Floats:
    rates: Floats = np.histogram(run["sent_s"].to_numpy(), edges)[0] / np.diff(edges)
    return rates


def _in_flight(run: pl.DataFrame, edges: Floats) -> Floats:
    return _open_for(run, "e2e_ms", edges)


def _waiting(run: pl.DataFrame, edges: Floats) -> Floats:
    return _open_for(run, "queue_ms", edges)


def _open_for(run: pl.DataFrame, column: str, edges: Floats) -> Floats:
    served = run.filter(pl.col(column) > 0)
    sent_s = served["sent_s"].to_numpy()
    return mean_open(sent_s, sent_s + served[column].to_numpy() / 1000, edges)


def _missing(run: pl.DataFrame, edges: Floats) -> Floats:
    sent_s = run["sent_s"].to_numpy()
    sent, missed = (np.histogram(s, edges)[0] for s in (sent_s, sent_s[~run["met_slo"].to_numpy()]))
    return np.where(sent > 0, missed / np.maximum(sent, 1), np.nan)
