"""What the search found, as the figures and sentences of the summary."""

from msgspec import structs

from kvreplay.analysis.plan.limits import limit
from kvreplay.analysis.plan.search import ALL, Found, Search
from kvreplay.analysis.plan.summary import Candidate, Choice, Headroom
from kvreplay.analysis.plan.trials import Trial, headroom
from kvreplay.analysis.run.figures import completed_rows, serving_figures
from kvreplay.analysis.run.idle import IdleReplicas
from kvreplay.analysis.run.warnings import replica_warnings, serving_warnings
from kvreplay.executors.executor import values
from kvreplay.formatting import given_share, price, share
from kvreplay.scenario.command import command_line, worth_naming
from kvreplay.scenario.options import RUN_OPTIONS
from kvreplay.scenario.scenario import Scenario

_ALWAYS_NAMED = ("model", "gpu", "gpus", "tp", "layout", "router", "slo_ttft", "slo_tpot")


def candidate(search: Search, found: Found) -> Candidate:
    space, point = search.space, found.point
    design, settings = space.designs[point.design], space.settings(point)
    gpu, serving = design.scenario.colocated.deployment.gpu.name, settings.serving
    parts = [f"{serving.gpus} × {gpu}", point.layout.name, tp_words(design.scenario)]
    if point.layout.prefill > 1:
        parts.append(str(settings.router))
    if len(space.asked.base.caches) > 1:
        parts.append(settings.caches[0].spec)
    parts += [f"{tier.name} tier" for tier in settings.tiers]
    return Candidate(
        name=", ".join(parts),
        family=design.family,
        gpu=gpu,
        gpus=serving.gpus,
        layout=point.layout.name,
        options=worth_naming(settings.to_dict(), *RUN_OPTIONS, always=_ALWAYS_NAMED),
        price_per_hour=float(found.cost) if space.asked.prices else None,
        slo_attainment=search.attainment(found.score),
        overloaded=found.score.overloaded,
        meets_slo=search.meets(found.score),
    )


def tp_words(scenario: Scenario) -> str:
    prefill, decode = scenario.prefill.deployment.tp, scenario.decode.deployment.tp
    return f"TP {prefill}" if prefill == decode else f"TP {prefill} and {decode}"


def choices(
    search: Search, best: dict[str, Found], sources: list[str]
) -> tuple[dict[str, Choice], dict[str, list[str]]]:
    """By family: each in full, and the warnings of its run."""
    has_a_rate = search.runner.serving.concurrency is None
    good = [found for found in best.values() if has_a_rate and search.meets(found.score)]
    trials = [Trial(found.point, search.allowed_missed) for found in good]
    rooms = dict(zip(good, values(search.executor, headroom, search.runner, trials), strict=True))
    both = {name: _choice(search, found, rooms.get(found), sources) for name, found in best.items()}
    return {name: c for name, (c, _) in both.items()}, {name: w for name, (_, w) in both.items()}


def _choice(
    search: Search, found: Found, room: Headroom | None, sources: list[str]
) -> tuple[Choice, list[str]]:
    traffic, point, brief = search.traffic, found.point, candidate(search, found)
    design = search.space.designs[point.design]
    scenario = Scenario(
        design.scenario.deployments, search.space.settings(point), traffic.block_size
    )
    trial = Trial(point, ALL)
    run = search.runner.simulate(trial)
    serving = serving_figures(traffic, scenario, point.layout, run)
    speedup = (room and room.breaks_at) or 1.0
    strained = run if speedup == 1 else search.runner.simulate(trial._replace(speedup=speedup))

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
        limit=limit(traffic, scenario, point.layout, strained, speedup),
    )
    warnings = replica_warnings(scenario, [point.layout])
    warnings += scenario.prefill.hit_rule_cost(traffic)
    warnings += serving_warnings(traffic, scenario, [point.layout], [serving], [run])
    return choice, list(dict.fromkeys(warnings))


def answer(search: Search, winner: Choice) -> str:
    hourly = "" if winner.price_per_hour is None else f", at {price(winner.price_per_hour)} an hour"
    return (
        f"The {'cheapest' if hourly else 'smallest'} deployment that {_goal(search)} is "
        f"{winner.name}{hourly}: it attains {attained(search, winner.slo_attainment)}"
        f"{' in its worst class' if winner.serving.classes else ''}."
    )


def why_none(search: Search, closest: Choice) -> str:
    opening = f"No deployment of up to {search.space.most_gpus} GPUs {_goal(search)}"
    traffic, designs = search.traffic, search.space.designs
    # Caches and tiers make no difference to an idle replica that has every hit.
    alike = {(d.scenario.settings.hardware, tp_words(d.scenario), d.kind): d for d in designs}
    idle = {d.scenario: IdleReplicas(traffic, d.scenario) for d in alike.values()}
    tallies = [
        ([*map(traffic.total, idle[d.scenario].misses(d.smallest))], d) for d in alike.values()
    ]
    counts, fastest = min(tallies, key=lambda pair: sum(pair[0]))
    allowed_misses = search.allowed_missed * search.requests
    if sum(counts) <= allowed_misses:
        return (
            f"{opening}. {_nearest(search, closest)} "
            f"{closest.limit.sentence} Try a larger --gpus, or another --gpu, --tp or --tier."
        )
    causes = (
        "of requests exceed the model's context or the KV pool",
        "of prompts exceed the TTFT limit",
        "of requests exceed the TPOT limit",
    )
    parts = [f"{share(n / search.requests)} {c}" for n, c in zip(counts, causes, strict=True) if n]
    replica = f"{fastest.scenario.colocated.deployment.gpu.name} at {tp_words(fastest.scenario)}"
    advice = "Loosen the SLO or --attainment, or try another --gpu, --tp or --dtype"
    if counts[0] > allowed_misses:
        has_pool = fastest.scenario.settings.hardware.kv_pool is not None
        room = "raise --kv-pool" if has_pool else "try another --gpu, --tp or --kv-dtype"
        advice = f"Those requests fit at no size: {room}, or take a --model with a longer context"
    return (
        f"{opening}, and more replicas would not be enough: on an idle replica of the best kind "
        f"tried ({replica}), with every possible cache hit, {' and '.join(parts)}. {advice}."
    )


def _nearest(search: Search, closest: Choice) -> str:
    """Runs far from the SLO were stopped, so which of those is the closest is not known."""
    figure = attained(search, closest.slo_attainment)
    if closest.overloaded or closest.slo_attainment < search.floor:
        return (
            f"None attains even {given_share(search.floor)} without a growing queue; "
            f"{closest.name}, for one, attains {figure}."
        )
    return f"The closest is {closest.name}, at {figure}."


def attained(search: Search, attainment: float) -> str:
    return share(attainment, search.space.asked.own.attainment)


def _goal(search: Search) -> str:
    attainment = given_share(search.space.asked.own.attainment)
    if search.runner.serving.class_by:
        return f"serves {attainment} of each class's requests within its SLO"
    return f"serves {attainment} of requests within {search.runner.serving.slo}"
