"""What `plan` and `frontier` print."""

from collections.abc import Iterator

from kvreplay.launch.summary import Launch
from kvreplay.report.captions import search_counts, seeds_sentence
from kvreplay.report.plan_tables import (
    choices_table,
    frontier_table,
    gpu_tables,
    pareto_table,
    periods_table,
    plan_class_tables,
)
from kvreplay.report.terminal.console import Part, Pasteable
from kvreplay.report.terminal.results import trace_lines
from kvreplay.search.frontier.summary import FrontierSummary
from kvreplay.search.plan.summary import PlanSummary
from kvreplay.words.formatting import counted, listed


def plan_report(summary: PlanSummary) -> Iterator[Part]:
    """A winner has been announced by now. The last line is its `run` command."""
    settings, winner = summary.settings, summary.winner
    if winner is None:
        yield summary.sentence
    else:
        yield from filter(
            None, (winner.limit.sentence, summary.robustness, seeds_sentence(summary))
        )
    yield "\nThe cheapest of each kind that meets the SLO, or else the best found:"
    yield choices_table(summary)
    for each in (*plan_class_tables(summary), *gpu_tables(summary)):
        yield from ("", each)
    if summary.frontier:
        yield from ("\nThe most attainment found at each cost:", frontier_table(summary))
    if summary.periods:
        yield from ("\nWhat each part of the trace needs:", periods_table(summary))
    yield ""
    yield from trace_lines(summary.trace, settings)
    gpus = [*settings["gpu"], *settings.get("prefill_gpu", ()), *settings.get("decode_gpu", ())]
    yield (
        f"Model: {settings['model']} on up to {settings['gpus']} × "
        f"{' or '.join(dict.fromkeys(gpus))}, TP {listed(settings['tp'])}, {settings['cost']} cost"
    )
    yield f"Search: {search_counts(summary.search)}"
    yield summary.accuracy
    if summary.launch is not None:
        yield from _launch_lines(summary.launch)
    if winner is not None:
        yield from ("\nTo simulate it again:", Pasteable(winner.command))


def _launch_lines(launch: Launch) -> Iterator[Part]:
    yield f"\nTo launch it with {launch.release}:"
    for command in launch.commands:
        yield from (Pasteable(f"# {_one_line(command.purpose)}"), Pasteable(command.line))
    yield from (Pasteable(f"# Not expressed: {_one_line(note)}") for note in launch.not_expressed)


def _one_line(text: str) -> str:
    """A name with a line break must not end a shell's comment."""
    return " ".join(text.splitlines())


def frontier_report(summary: FrontierSummary) -> Iterator[Part]:
    yield from (summary.sentence, "", pareto_table(summary), "")
    yield from trace_lines(summary.trace, summary.settings)
    yield f"Model: {summary.settings['model']}; {counted(summary.simulated, 'run')} simulated"
    yield summary.accuracy
    yield "\nThe command of each point:"
    for number, point in enumerate(summary.points, 1):
        yield Pasteable(f"{point.command}  # {number}")
