"""The charts of several models."""

from collections.abc import Mapping

from kvreplay.evaluate.summary import Serving
from kvreplay.report.html import breakdowns, plots
from kvreplay.report.html.parts import Charts
from kvreplay.report.sections.fleet import MODELS
from kvreplay.words.formatting import amount


def model_charts(models: Mapping[str, Serving]) -> dict[str, Charts]:
    if not models:
        return {}
    gpus = {
        name: {pool.role: float(pool.gpus) for pool in each.pools} for name, each in models.items()
    }
    figures = [plots.amount_bars("GPUs of each model", gpus, amount)]
    if served := {name: each for name, each in models.items() if each.completed}:
        figures.append(breakdowns.latency_figure(served))
    return {MODELS: Charts(figures)}
