"""What an hour and a million tokens cost."""

from collections.abc import Iterator

from msgspec import structs

from kvreplay.evaluate.fleet import PoolHistory
from kvreplay.evaluate.headroom import LoadLimit, Throughput
from kvreplay.evaluate.summary import Served, Serving
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.scenario import Scenario
from kvreplay.experiment.traffic import Traffic
from kvreplay.serving.clock import TICKS_PER_S
from kvreplay.serving.spec import Outcome
from kvreplay.words.notices import Notice, notice

_FEW_REQUESTS = 200


def price_notices(layout: Layout, limit: LoadLimit | None) -> Iterator[Notice]:
    if limit and limit.requests < _FEW_REQUESTS:
        yield notice("price_rests_on_few", layout=layout.name, count=limit.requests)


def priced(
    figures: Serving,
    traffic: Traffic,
    scenario: Scenario,
    layout: Layout,
    run: Outcome,
    limit: LoadLimit | None,
) -> Serving:
    """Add the most load and prices. A closed loop or changing fleet is priced at its own load."""
    experiment = scenario.experiment
    if limit is not None:
        holds_at, breaks_at = structs.astuple(limit.headroom)
        figures = structs.replace(figures, max_load=holds_at, max_load_is_least=breaks_at is None)
    if not experiment.prices:
        return figures
    cost = scenario.hourly_cost(layout)
    hourly = float(cost.of(layout))
    if figures.fleet_changes and figures.duration_s:
        start = int(run.arrival[run.measured].min())
        end = start + round(figures.duration_s * TICKS_PER_S)
        spent = (
            float(each) * PoolHistory(run, pool).replica_s(start, end)
            for pool, each in enumerate(cost.replicas)
        )
        hourly = sum(spent) / figures.duration_s + float(cost.shared)
    mean_gpus = 3600 * (figures.gpu_hours or 0) / (figures.duration_s or 1)
    as_run = throughput_of(figures, mean_gpus if figures.fleet_changes else figures.gpus)
    has_no_rate = traffic.load.clients or experiment.failures or experiment.autoscale
    speedup, rate = None, Throughput(0.0, 0.0)
    if limit is not None:
        speedup, rate = limit.headroom.holds_at, limit.throughput
    elif figures.completed and has_no_rate:
        speedup, rate = 1.0, as_run
    return structs.replace(
        figures,
        price_per_hour=hourly,
        cost=hourly * figures.duration_s / 3600,
        price_per_million_tokens_as_run=per_million(hourly, as_run.tokens_per_s),
        price_per_million_tokens=per_million(hourly, rate.tokens_per_s),
        price_per_million_output_tokens=per_million(hourly, rate.output_tokens_per_s),
        priced_at_speedup=speedup,
    )


def throughput_of(figures: Served, gpus: float) -> Throughput:
    output = gpus * (figures.output_tokens_per_s_per_gpu or 0)
    return Throughput(gpus * (figures.input_tokens_per_s_per_gpu or 0) + output, output)


def per_million(hourly: float, tokens_per_s: float) -> float | None:
    return hourly / 3600 / tokens_per_s * 1e6 if tokens_per_s else None
