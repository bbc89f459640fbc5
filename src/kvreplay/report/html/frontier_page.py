"""The page of `kvreplay frontier`."""

from itertools import cycle

from kvreplay.report.charts.theme import INK, PALETTE
from kvreplay.report.files.folder import Saved
from kvreplay.report.html import plots, words
from kvreplay.report.html.parts import Command, Figure, Key, Section, Tile, WebPage
from kvreplay.report.plan_tables import line_name, pareto_table
from kvreplay.search.frontier.summary import FrontierSummary
from kvreplay.words.formatting import amount, given_share


def frontier_page(saved: Saved) -> WebPage:
    summary = saved.summary(FrontierSummary)
    settings, points = summary.settings, summary.points
    most = max(points, key=lambda point: point.output_tokens_per_s_per_gpu)
    fastest = max(points, key=lambda point: point.tokens_per_s_per_user)
    finding = (
        "A heavier load gets more from each GPU, and gives each user less. On each line, no "
        "deployment and load that was tried does better in both."
    )
    load = "A closed loop of clients sends the requests, whatever the trace's clock says."
    if summary.load == "sessions":
        load = "A steady number of sessions."
    load += " A point that is overloaded, or queues for over a third of its latency, is left out."
    return WebPage(
        kind="Throughput and speed",
        answer=summary.sentence,
        subject=f"{settings['model']} on {settings['gpus']} GPUs · "
        + words.trace_name(summary.sources),
        tiles=[
            Tile("Most for each GPU", amount(most.output_tokens_per_s_per_gpu), "output tokens/s"),
            Tile("Most for each user", amount(fastest.tokens_per_s_per_user), "tokens/s"),
        ],
        warnings=summary.warnings,
        sections=[
            Section(
                "What can these GPUs give?", finding, [_figure(summary)], [pareto_table(summary)]
            )
        ],
        assumptions=[
            *words.trace_assumptions(summary.trace, settings | {"concurrency": None}),
            ("Load", load),
            ("Speed", "Tokens a second at the median TPOT. It leaves out the wait for the first."),
            ("SLO", words.slo(settings)),
        ],
        commands=[
            words.reproduce(summary.command, summary.sources),
            *(Command(f"Point {n}", point.command) for n, point in enumerate(points, 1)),
        ],
        settings=words.every_setting(settings),
        version=summary.version,
        caveat=f"{words.SIMULATED} {summary.accuracy}",
    )


def _figure(summary: FrontierSummary) -> Figure:
    series, dots = [], []
    for (line, points), color in zip(summary.lines().items(), cycle(PALETTE)):
        speeds = [point.tokens_per_s_per_user for point in points]
        rates = [point.output_tokens_per_s_per_gpu for point in points]
        series.append(plots.Series(line_name(*line), color, speeds, rates))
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
    met = Key(f"{given_share(summary.settings['attainment'])} meet the SLO", INK, "ring")
    return Figure("Throughput against speed", chart, [*plots.line_keys(series), met])
