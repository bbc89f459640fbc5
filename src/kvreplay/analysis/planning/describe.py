"""Deployments as the summary shows them."""

from msgspec import structs

from kvreplay.analysis.cluster import Cluster
from kvreplay.analysis.command import command_line, worth_naming
from kvreplay.analysis.doubts import serving_warnings
from kvreplay.analysis.executors.executor import values
from kvreplay.analysis.planning.bench import Trial, headroom
from kvreplay.analysis.planning.limits import limit
from kvreplay.analysis.planning.search import Found, Search
from kvreplay.analysis.planning.summary import Candidate, Choice, Headroom
from kvreplay.analysis.serving_figures import completed_rows, serving_figures
from kvreplay.analysis.settings import RUN_OPTIONS

_ALWAYS_NAMED = ("model", "gpu", "gpus", "tp", "layout", "router", "slo_ttft", "slo_tpot")


def candidate(search: Search, found: Found) -> Candidate:
    space, point = search.space, found.point
    design, settings = space.designs[point.design], space.settings(point)
    gpu, serving = design.cluster.colocated.deployment.gpu.name, settings.serving
    parts = [f"{serving.gpus} × {gpu}", point.layout.name, tp_words(design.cluster)]
    parts += [str(settings.router)] * (point.layout.prefill > 1)
    parts += [settings.caches[0].spec] * (len(space.question.base.caches) > 1)
    parts += [f"{tier.name} tier" for tier in settings.tiers]
    return Candidate(
        name=", ".join(parts),
        family=design.family,
        gpu=gpu,
        gpus=serving.gpus,
        layout=point.layout.name,
        options=worth_naming(settings.to_dict(), *RUN_OPTIONS, always=_ALWAYS_NAMED),
        price_per_hour=float(found.cost) if space.question.prices else None,
        slo_attainment=search.attainment(found.score),
        overloaded=found.score.overloaded,
        meets_slo=search.meets(found.score),
    )


def tp_words(cluster: Cluster) -> str:
    prefill, decode = cluster.prefill.deployment.tp, cluster.decode.deployment.tp
    return f"TP {prefill}" if prefill == decode else f"TP {prefill} and {decode}"


def choices(
    search: Search, best: dict[str, Found], sources: list[str]
) -> tuple[dict[str, Choice], dict[str, list[str]]]:
    """By family: each in full, and the warnings of its run."""
    has_a_rate = search.bench.serving.concurrency is None
    good = [found for found in best.values() if has_a_rate and search.meets(found.score)]
    trials = [Trial(found.point, search.allowed_misses) for found in good]
    rooms = dict(zip(good, values(search.executor, headroom, search.bench, trials), strict=True))
    both = {name: _choice(search, found, rooms.get(found), sources) for name, found in best.items()}
    return {name: c for name, (c, _) in both.items()}, {name: w for name, (_, w) in both.items()}


def _choice(
    search: Search, found: Found, room: Headroom | None, sources: list[str]
) -> tuple[Choice, list[str]]:
    traffic, point, brief = search.traffic, found.point, candidate(search, found)
    design = search.space.designs[point.design]
    deployment = design.cluster.colocated.deployment
    cluster = Cluster(deployment, search.space.settings(point), traffic.block_size)
    trial = Trial(point, search.requests)
    run = search.bench.simulate(trial)
    serving = serving_figures(traffic, cluster, point.layout, run)
    speedup = (room and room.breaks_at) or 1.0
    strained = run if speedup == 1 else search.bench.simulate(trial._replace(speedup=speedup))

    rows = completed_rows(run, traffic.warmup)
    output_tokens = int(traffic.trace.output_tokens[rows].sum())
    tokens = int(traffic.trace.input_tokens[rows].sum()) + output_tokens

    def per_million(count: int) -> float | None:
        if brief.price_per_hour is None or count == 0:
            return None
        return brief.price_per_hour * (serving.duration_s / 3600) / (count / 1e6)

    choice = Choice(
        **structs.asdict(brief),
        command=command_line("run", sources, brief.options),
        serving=serving,
        price_per_million_tokens=per_million(tokens),
        price_per_million_output_tokens=per_million(output_tokens),
        headroom=room,
        limit=limit(traffic, design, cluster, point.layout, strained, speedup),
    )
    return choice, [*deployment.warnings, *serving_warnings(traffic, cluster, [serving], [run])]
