"""Predicted against measured latency."""

import altair as alt

from kvreplay.fit.calibration.validate import MAIN_METRICS, Comparison, Validation, score
from kvreplay.report.charts.theme import FAINT, GREY, Chart, log_ticks
from kvreplay.words.formatting import share

_BAND = 0.25
_SIDE = 300


def validation_plot(result: Validation) -> Chart:
    metrics = result.main_metrics()
    panels = [_panel([p for p in result.points if p.metric == m], m) for m in metrics]
    return alt.hconcat(*panels).properties(
        title=alt.Title(
            "Predicted against measured",
            subtitle=f"Cost: {result.cost}. A point is a benchmark; the band is ±{_BAND:.0%}.",
        )
    )


def _panel(points: list[Comparison], metric: str) -> alt.LayerChart:
    values = [value for point in points for value in (point.measured, point.predicted)]
    low, high = min(values) / 1.5, max(values) * 1.5
    scale = alt.Scale(type="log", domain=[low, high], nice=False)
    axis = alt.Axis(values=log_ticks(low, high), format="~s" if low >= 1 else "~g")
    unit = "ms" if metric.endswith("_ms") else "tokens/s a GPU"
    x = alt.X("measured:Q", scale=scale, axis=axis, title=f"measured, {unit}")

    def y(field: str) -> alt.Y:
        return alt.Y(f"{field}:Q", scale=scale, axis=axis, title=f"predicted, {unit}")

    ends = [
        {"measured": v, "below": v * (1 - _BAND), "above": v * (1 + _BAND)} for v in (low, high)
    ]
    guide = alt.Chart({"values": ends})
    rows = [
        {"measured": p.measured, "predicted": p.predicted, "GPU": p.row.group("gpu")}
        for p in points
    ]
    many = len(points) > 200
    dots = alt.Chart({"values": rows}).mark_point(
        size=14 if many else 50, opacity=0.6 if many else 1
    )
    found = score(points)
    layers = alt.layer(
        guide.mark_area(color=FAINT, clip=True).encode(x, y("below"), y2="above:Q"),
        guide.mark_line(color=GREY, strokeWidth=1).encode(x, y("measured")),
        dots.encode(x, y("predicted"), alt.Color("GPU:N", legend=alt.Legend(symbolOpacity=1))),
    )
    assert isinstance(layers, alt.LayerChart)  # only facetted layers give anything else
    panel: alt.LayerChart = layers.properties(
        width=_SIDE,
        height=_SIDE,
        title=alt.Title(
            f"Mean {MAIN_METRICS[metric]}" if metric in MAIN_METRICS else metric,
            subtitle=f"{found.points:,} rows; median error {share(found.median_error)}, "
            f"p90 {found.p90_error:.0%}",
        ),
    )
    return panel
