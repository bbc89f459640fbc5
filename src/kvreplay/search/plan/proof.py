"""A plan's cheapest proof: its smallest unit on real GPUs, with that unit's share of the peak."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kvreplay.config.options import option_names
from kvreplay.errors import KvreplayError
from kvreplay.evaluate.peak import peak_rows
from kvreplay.experiment.command import command_line
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.options import NEED_A_TRACE, RESHAPE_THE_LOAD
from kvreplay.experiment.scenario import Scenario
from kvreplay.experiment.target import USUAL_WINDOW_S
from kvreplay.experiment.traffic import Traffic
from kvreplay.launch.abilities import STACKS
from kvreplay.launch.checkpoint import checkpoint_of
from kvreplay.launch.commands import front_url
from kvreplay.launch.generators import RESULTS, ExportedLoad
from kvreplay.launch.launch import launch
from kvreplay.launch.summary import LaunchCommand
from kvreplay.trace.options import TraceOptions
from kvreplay.trace.tools.replayable import sent_block_size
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
    """With the share of the load at which none of its pools is busier than the layout's."""
    least = min(layout.counts)
    unit = layout._replace(
        prefill=round(layout.prefill / least), decode=round(layout.decode / least)
    )
    return unit, min(own / whole for own, whole in zip(unit.counts, layout.counts, strict=True))


def proof(
    traffic: Traffic,
    scenario: Scenario,
    layout: Layout,
    sources: Sequence[str],
    run_options: Mapping[str, Any],
    plan_options: Mapping[str, Any],
) -> list[LaunchCommand]:
    """Empty for a closed loop, which has no schedule to export."""
    if traffic.load.clients:
        return []
    unit, part = smallest_unit(layout)
    router = str(scenario.experiment.router)
    if not router.startswith(("round-robin", "least-loaded", "random")):
        is_sglang = scenario.experiment.engine.name == "sglang"
        router = "least-loaded" if is_sglang or not unit.decode else "cache-aware"
    alone = Scenario(
        scenario.experiment.changed({"router": router}, router=router), traffic.block_size
    )
    model, starts = _starts(traffic, alone, unit, plan_options.get("checkpoint"))
    exported = ExportedLoad(_LOAD, 0, sent_block_size(traffic.trace), traffic.clients_wait)
    taken = option_names(TraceOptions).union(RESHAPE_THE_LOAD)
    load = {name: value for name, value in run_options.items() if name in taken}
    load |= _peak(traffic, part) | {"for": "aiperf", "out": _LOAD}
    left_out = {*NEED_A_TRACE, *_OF_THE_FLEET, "block_size", "seed"}
    served = {name: value for name, value in run_options.items() if name not in left_out}
    served |= {"gpus": alone.experiment.gpus(unit), "layout": unit.name, "sent": _LOAD}
    served |= {"router": router} if unit.decode else {}
    results = [f"{exported.folder}/{RESULTS['aiperf']}"]
    steps = {
        f"Write its share of the peak, {part:.0%}": command_line("convert", sources, load),
        "Send that": exported.command("aiperf", model, front_url(alone, unit)),
    }
    if len({each.deployment.gpu for each in alone.experiment.pools_of(unit)}) > 1:
        steps["Compare"] = command_line("compare", results, served)  # a profile is for one GPU
    else:
        again = {**plan_options, "cost": _PROFILE}
        fitted = {name: value for name, value in served.items() if name != "cost"}
        steps["Fit the cost to the results"] = command_line(
            "calibrate", results, fitted | {"out": _PROFILE}
        )
        steps["Plan again"] = command_line("plan", sources, again)
    return [
        *starts,
        *(LaunchCommand(role="client", purpose=p, line=line) for p, line in steps.items()),
    ]


def _starts(
    traffic: Traffic, scenario: Scenario, unit: Layout, checkpoint: str | None
) -> tuple[str, list[LaunchCommand]]:
    """The model's name at the server, and the commands or, if we have none, what to start."""
    trace, deployment = traffic.trace, scenario.first.deployment
    try:
        model = checkpoint_of(deployment, checkpoint).name
    except KvreplayError:
        model = checkpoint = "CHECKPOINT"
    longest = int((trace.input_tokens + trace.output_tokens).max())
    engine, router = scenario.experiment.engine.name, scenario.experiment.router
    fault = STACKS[engine].fault(scenario, unit, router) if engine in STACKS else f"it is {engine}"
    if not fault:
        return model, launch(engine, scenario, unit, checkpoint, longest).commands
    what = unit.name if unit.decode else "one replica"
    purpose = f"Start {what} at {front_url(scenario, unit)}. We have no command for that: {fault}"
    return model, [LaunchCommand(role=unit.roles[0], purpose=purpose, line="")]


def _peak(traffic: Traffic, part: float) -> dict[str, Any]:
    """The options of `convert` for that part of it, after as long again to warm the caches."""
    load, trace = traffic.load, traffic.trace
    if load.sessions:
        users = math.ceil(load.sessions * load.growth * part)
        return {"sessions": users, "growth": None, "duration": f"{USUAL_WINDOW_S:g}s"}
    rows, time_s = peak_rows(traffic), paced_ns(trace) / 1e9 / load.speedup
    end_s = math.floor(max(time_s[rows.stop - 1], min(2 * USUAL_WINDOW_S, time_s.max()))) + 1
    start_s = max(0, end_s - round(2 * USUAL_WINDOW_S) - 1)
    # A sample is of whole conversations, and needs one.
    least = 1 / len(np.unique(traffic.inferred_conversations))
    return {
        "start": f"{start_s}s" if start_s else None,
        "end": f"{end_s}s" if end_s <= time_s.max() else None,
        "sample": float(f"{max(part, least):.3g}") if part < 1 else None,
    }
