"""The report of `kvreplay frontier`."""

from kvreplay.report.sections.report import Report, Room, Section, ShellCommand, Tile
from kvreplay.report.sections.stated import Stated, trace_assumptions, trace_name
from kvreplay.report.tables import Table, table
from kvreplay.search.frontier.summary import FrontierSummary
from kvreplay.words.formatting import amount, count, counted, latency, price, share

CURVES = "What can these GPUs give?"


def frontier_report(summary: FrontierSummary, room: Room) -> Report:
    stated, points = Stated.of(summary.settings), summary.points
    meeting = [point for point in points if point.meets_slo]
    most = max(point.output_tokens_per_s_per_gpu for point in meeting or points)
    fastest = max(point.tokens_per_s_per_user for point in points)
    finding = (
        "A heavier load gets more from each GPU, and gives each user less. On each line, no "
        "deployment and load that was tried does better in both."
    )
    load = "A closed loop of clients sends the requests, whatever the trace's clock says."
    if summary.load == "sessions":
        load = "A steady number of sessions."
    load += " A point that is overloaded, or queues for over a third of its latency, is left out."
    speed = "Tokens a second at the median TPOT. It leaves out the wait for the first."
    details = [("Load", load), ("Speed", speed), ("SLO", stated.slo_sentence())]
    return Report(
        kind="Throughput and speed",
        answer=summary.sentence,
        subject=f"{stated.model} on {stated.gpus} GPUs · {trace_name(summary.sources)}",
        tiles=[
            Tile(
                "Most for each GPU",
                amount(most),
                f"output tokens/s, {'within' if meeting else 'outside'} the SLO",
            ),
            Tile("Most for each user", amount(fastest), "tokens/s"),
        ],
        assumptions=[
            *trace_assumptions(summary.trace, stated),
            ("Model", f"{stated.model}; {counted(summary.simulated, 'run')} simulated"),
            *(details if room.details else ()),
        ],
        sections=[Section(CURVES, [finding], [pareto_table(summary)])],
        settings=summary.settings,
        caveat=summary.accuracy,
        commands=[ShellCommand(f"Point {n}", point.command) for n, point in enumerate(points, 1)],
    )


def pareto_table(frontier: FrontierSummary) -> Table:
    rows = [
        [
            str(number),
            point.name,
            count(point.load),
            amount(point.output_tokens_per_s_per_gpu),
            amount(point.tokens_per_s_per_user),
            latency(point.ttft_p99_ms),
            share(point.slo_attainment),
            price(point.price_per_million_tokens),
        ]
        for number, point in sorted(enumerate(frontier.points, 1), key=lambda p: not p[1].meets_slo)
    ]
    load, a_million = "sessions" if frontier.load == "sessions" else "clients", "a million\ntokens"
    header = ["", "deployment", load, "output\ntokens/s\na GPU", "tokens/s\na user", "TTFT\np99"]
    whole = table([*header, "meet\nthe SLO", a_million], rows, labels=2)
    if Stated.of(frontier.settings).price:
        return whole._replace(
            caption="Prices are in the currency of --price, at each point's load."
        )
    return whole.without(a_million)
