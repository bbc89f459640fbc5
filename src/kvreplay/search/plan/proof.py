"""A plan's cheapest proof: its smallest unit on real GPUs, with that unit's share of the peak."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from kvreplay.config.options import option_names
from kvreplay.errors import DataError, KvreplayError
from kvreplay.evaluate.figures import serving_figures
from kvreplay.evaluate.judge import Judge
from kvreplay.evaluate.peak import peak_rows
from kvreplay.evaluate.stretch import scaled
from kvreplay.experiment.command import command_line
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.nodes import Spot
from kvreplay.experiment.options import NEED_A_TRACE, OF_TURNS, POOL_GPUS, RESHAPE_THE_LOAD
from kvreplay.experiment.scenario import Scenario
from kvreplay.experiment.target import USUAL_WINDOW_S
from kvreplay.experiment.traffic import Traffic
from kvreplay.launch.abilities import STACKS
from kvreplay.launch.checkpoint import checkpoint_of
from kvreplay.launch.commands import front_url
from kvreplay.launch.generators import RESULTS, ExportedLoad
from kvreplay.launch.launch import launch
from kvreplay.launch.summary import LaunchCommand
from kvreplay.search.plan.summary import Choice, Proof, Sensitivity
from kvreplay.trace.model import Trace
from kvreplay.trace.options import TraceOptions
from kvreplay.trace.tools.convert import chosen
from kvreplay.trace.tools.options import ConvertOptions
from kvreplay.trace.tools.replayable import in_sessions, sent_block_size, session_turns
from kvreplay.trace.tools.turns import paced_ns

_LOAD, _PROFILE = "proof.jsonl", "proof-profile.json"
_OF_THE_FLEET = (
    "router",
    "class_by",
    "class_",
    "slo_ttft",
    "slo_tpot",
    "attainment",
    "window",
    "price",
)


def smallest_unit(layout: Layout) -> tuple[Layout, float]:
    """The unit, and the share of the load at which no pool of it is busier than the layout's."""
    least = min(layout.counts)
    unit = layout._replace(
        prefill=round(layout.prefill / least), decode=round(layout.decode / least)
    )
    return unit, min(own / whole for own, whole in zip(unit.counts, layout.counts, strict=True))


def proof(
    traffic: Traffic,
    scenario: Scenario,
    winner: Choice,
    cases: Sequence[Sensitivity],
    sources: Sequence[str],
    plan_options: Mapping[str, Any],
) -> Proof | None:
    """The steps that test the winner. None for a closed loop, which has no schedule to export."""
    if traffic.load.clients:
        return None
    (unit, part), run_options = smallest_unit(scenario.experiment.layouts[0]), winner.options
    router = str(scenario.experiment.router)
    if not router.startswith(("round-robin", "least-loaded", "random")):
        is_sglang = scenario.experiment.engine.name == "sglang"
        router = "least-loaded" if is_sglang or not unit.decode else "cache-aware"
    alone = Scenario(
        scenario.experiment.changed({"router": router}, router=router), traffic.block_size
    )
    model, starts = _starts(traffic, alone, unit, plan_options.get("checkpoint"))
    exported = ExportedLoad(_LOAD, 0, sent_block_size(traffic.trace), traffic.clients_wait)
    taken = option_names(TraceOptions).union(RESHAPE_THE_LOAD, OF_TURNS)
    load = {name: value for name, value in run_options.items() if name in taken}
    peak, sent = _peak(traffic, part)
    load |= peak | {"for": "aiperf", "out": _LOAD}
    left_out = {*NEED_A_TRACE, *_OF_THE_FLEET, "block_size", "seed"}
    served = {name: value for name, value in run_options.items() if name not in left_out}
    served |= {"gpus": alone.experiment.gpus(unit), "layout": unit.name, "sent": _LOAD}
    served |= {"router": router} if unit.decode else {}
    results = [f"{exported.folder}/{RESULTS['aiperf']}"]
    sampled = peak.get("sample") or (part if traffic.load.sessions else 1)
    steps = {
        f"Write {sampled:.0%} of the peak for it": command_line("convert", sources, load),
        "Send that": exported.command("aiperf", model, _url(alone, unit)),
    }
    if len({each.deployment.gpu for each in alone.experiment.pools_of(unit)}) > 1:
        steps["Compare"] = command_line("compare", results, served)  # a profile is for one GPU
    else:
        again = {name: value for name, value in plan_options.items() if name not in POOL_GPUS}
        again |= {"gpu": run_options["gpu"], "cost": _PROFILE}  # a profile is for one GPU
        again |= {"price": _prices(scenario, plan_options)} if "price" in again else {}
        fitted = {name: value for name, value in served.items() if name != "cost"}
        steps["Fit the cost to the results"] = command_line(
            "calibrate", results, fitted | {"out": _PROFILE}
        )
        steps["Plan again"] = command_line("plan", sources, again)
    starts += [LaunchCommand(role="client", purpose=p, line=line) for p, line in steps.items()]
    judge = Judge(_as_generated(traffic, sent), alone.experiment.target, [router])
    runs = (judge.in_full(scaled(alone.spec(unit), case.decode_factor)) for case in cases)
    figures = [serving_figures(judge.traffic, alone, unit, run) for run in runs]
    return Proof(
        steps=starts,
        ttft_ms=sorted(filter(None, (each.ttft_ms.mean for each in figures))),
        tpot_ms=sorted(filter(None, (each.tpot_ms.mean for each in figures))),
    )


def _prices(scenario: Scenario, plan_options: Mapping[str, Any]) -> list[str]:
    """The values of `--price` for the winner's GPU and for every tier."""
    tiers = [spec.partition(":")[0].strip().lower() for spec in plan_options.get("tier", ())]
    return scenario.experiment.prices.pairs_for([scenario.first.deployment], tiers)


def _url(scenario: Scenario, unit: Layout) -> str:
    first = scenario.experiment.pools_of(unit)[0].deployment
    return front_url(first, unit, Spot(0, 0, 0), first.nodes == 1)


def _as_generated(traffic: Traffic, sent: Trace) -> Traffic:
    trace = in_sessions(sent, session_turns(sent) & traffic.clients_wait)
    return traffic.of_trace(trace, sessions=None, speedup=1.0, warmup=0.0, reuse_replies=False)


def _starts(
    traffic: Traffic, scenario: Scenario, unit: Layout, checkpoint: str | None
) -> tuple[str, list[LaunchCommand]]:
    """The model's name at the server, and the commands or, if we have none, what to start."""
    deployment = scenario.first.deployment
    try:
        model = checkpoint_of(deployment, checkpoint).name
    except KvreplayError:
        model = checkpoint = "CHECKPOINT"
    engine, router = scenario.experiment.engine.name, scenario.experiment.router
    fault = STACKS[engine].fault(scenario, unit, router) if engine in STACKS else f"it is {engine}"
    if not fault:
        return model, launch(engine, scenario, unit, checkpoint, traffic.longest_context).commands
    what = unit.name if unit.decode else "one replica"
    purpose = f"Start {what} at {_url(scenario, unit)}. We have no command for that: {fault}"
    return model, [LaunchCommand(role=unit.roles[0], purpose=purpose, line="")]


def _peak(traffic: Traffic, part: float) -> tuple[dict[str, Any], Trace]:
    """`convert`'s options for this share of the peak with a warm-up, and the trace they give."""
    load, trace = traffic.load, traffic.trace
    if load.sessions:
        users = math.ceil(load.sessions * load.growth * part)
        options: dict[str, Any] = {
            "sessions": users,
            "growth": None,
            "duration": f"{USUAL_WINDOW_S:g}s",
        }
        return options, traffic.of_users(users, USUAL_WINDOW_S).as_sent()
    rows, time_s = peak_rows(traffic), paced_ns(trace) / 1e9 / load.speedup
    end_s = math.floor(max(time_s[rows.stop - 1], min(2 * USUAL_WINDOW_S, time_s.max()))) + 1
    start_s = max(0, end_s - round(2 * USUAL_WINDOW_S) - 1)
    options = {
        "start": f"{start_s}s" if start_s else None,
        "end": f"{end_s}s" if end_s <= time_s.max() else None,
    }
    whole = traffic.as_sent()
    while part < 1:
        options["sample"] = float(f"{part:.3g}")
        with suppress(DataError):  # a sample is of whole conversations, and may have none
            return options, chosen(whole, ConvertOptions.take(options), load.seed)
        part *= 2
    options["sample"] = None
    return options, chosen(whole, ConvertOptions.take(options), load.seed)
