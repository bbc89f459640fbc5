"""The chart of `kvreplay frontier`."""

from itertools import cycle

from kvreplay.report.charts.theme import INK, PALETTE
from kvreplay.report.files.folder import Saved
from kvreplay.report.html import plots
from kvreplay.report.html.parts import Charts, Figure, Key
from kvreplay.report.sections.frontier import CURVES
from kvreplay.report.sections.stated import Stated
from kvreplay.search.frontier.summary import FrontierSummary
from kvreplay.words.formatting import given_share


def frontier_charts(summary: FrontierSummary, _: Saved) -> dict[str, Charts]:
    series, dots = [], []
    for ((gpu, family), points), color in zip(summary.lines().items(), cycle(PALETTE)):
        speeds = [point.tokens_per_s_per_user for point in points]
        rates = [point.output_tokens_per_s_per_gpu for point in points]
        series.append(
            plots.Series(f"{gpu}, {'PD' if family == 'pd' else family}", color, speeds, rates)
        )
        dots += [
            {
                "x": x,
                "y": y,
                "color": color,
                "tip": f"{p.name}, load {p.load:,}",
                "met": p.meets_slo,
            }
            for p, x, y in zip(points, speeds, rates, strict=True)
        ]
    top = max(point.output_tokens_per_s_per_gpu for point in summary.points)
    across = plots.linear_axis("Tokens/s for each user", 1.05 * max(max(s.x) for s in series))
    up = plots.linear_axis("Output tokens/s for each GPU", 1.05 * top)
    rings = [dot | {"color": "transparent"} for dot in dots if dot["met"]]
    chart = plots.panel(
        plots.lines(series, across, up),
        plots.dots(dots, across, up, size=40),
        plots.dots(rings, across, up, size=90, stroke=INK),
    )
    met = Key(f"{given_share(Stated.of(summary.settings).attainment)} meet the SLO", INK, "ring")
    keys = [*plots.line_keys(series), met]
    return {CURVES: Charts([Figure("Throughput against speed", chart, keys)])}
