"""What the reports of `run` and `plan` say of several models together."""

from collections.abc import Iterator, Mapping

from kvreplay.evaluate.summary import FleetFigures, Serving, TraceSummary
from kvreplay.report.sections.report import Section, Tile
from kvreplay.report.sections.stated import Stated, traffic_words
from kvreplay.report.tables import Row, Table, meter
from kvreplay.words.formatting import UNKNOWN, count, counted, format_seconds, price, share

MODELS = "What does each model get?"


def fleet_subject(summary: TraceSummary, models: int) -> str:
    return f"{counted(models, 'model')} · {traffic_words(summary, Stated.of(summary.settings))}"


def fleet_tiles(fleet: FleetFigures | None) -> Iterator[Tile]:
    if fleet:
        yield Tile("GPUs", fleet.describe(), "for all the models")
        yield Tile("Nodes", count(fleet.nodes), f"with {counted(fleet.idle_gpus, 'GPU')} idle")


def models_section(
    summaries: Mapping[str, TraceSummary],
    deployments: Mapping[str, tuple[str, Serving]],
    fleet: FleetFigures | None,
) -> Section:
    """`deployments` has a name and the figures of each model that has one."""
    rows = []
    for model, summary in summaries.items():
        slo = " / ".join(map(format_seconds, Stated.of(summary.settings).slo))
        opening = [model, slo, count(summary.trace.requests)]
        if model not in deployments:
            rows.append(Row([model, "none", *opening[1:], *[UNKNOWN] * 3]))
            continue
        name, serving = deployments[model]
        figures = [
            meter(serving.judged_attainment),
            share(serving.hit_rate),
            price(serving.price_per_hour),
        ]
        row = Row([model, name, *opening[1:], *figures])
        rows.append(row._replace(tag="overloaded", tone="bad") if serving.overloaded else row)
    header = [
        "model",
        "deployment",
        "SLO: TTFT / TPOT",
        "requests",
        "meet it,\nat worst",
        "hit\nrate",
        "price\nan hour",
    ]
    listing = Table(header, rows, labels=3)
    finding = "Each model has its own replicas and its own SLO."
    if fleet:
        nodes, idle = counted(fleet.nodes, "node"), counted(fleet.idle_gpus, "GPU")
        finding += f" Packed together, they take {nodes}, with {idle} idle."
    is_priced = any(serving.price_per_hour for _, serving in deployments.values())
    return Section(MODELS, [finding], [listing if is_priced else listing.without(header[-1])])
