"""A log of real traffic, ready to be simulated on the deployment that served it."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from kvreplay.config.options import flag
from kvreplay.cost.profile import Profile
from kvreplay.errors import DataError, UsageError
from kvreplay.evaluate.analysis import source_names
from kvreplay.evaluate.warnings import (
    option_warnings,
    rejection_warnings,
    replica_warnings,
    shed_warnings,
)
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.scenario import Scenario, deploy_layouts
from kvreplay.experiment.settings import Settings
from kvreplay.experiment.traffic import read_traffic
from kvreplay.fit.compare.service import COMPARED_METRICS, Service
from kvreplay.progress import Progress, ignore_progress
from kvreplay.serving.simulate import simulate
from kvreplay.serving.spec import Outcome, Watch
from kvreplay.trace.model import NONE, Trace
from kvreplay.trace.read.arrivals import has_drawn_starts
from kvreplay.words.formatting import counted, first_few


class ServedLog:
    def __init__(
        self, source: Any, options: Mapping[str, Any], progress: Progress = ignore_progress
    ) -> None:
        """`options` are those of `run`."""
        given = {name: value for name, value in options.items() if value is not None}
        self.settings = settings = Settings.take({"layout": "colocated"} | given)
        self.sources = source_names(source)
        self.name = first_few(self.sources, 3) or "the log"
        _refuse_other_traffic(settings)
        deployments, layouts, _ = deploy_layouts(settings)
        if len(layouts) != 1:
            raise UsageError("--layout: give the one that served the log, as in colocated or 3p5d")
        self.traffic = read_traffic(source, settings, progress)
        self.trace = trace = self.traffic.trace
        self.observed, doubts = _as_observed(trace, settings)
        self.measured = np.arange(len(trace)) >= self.traffic.warmup
        if all(np.isnan(self.observed.of(metric)).all() for metric in COMPARED_METRICS):
            raise DataError(
                f"{self.name}: no request has an observed ttft_ms, e2e_ms or cached_tokens. If a "
                "column holds one, name it, as in --column ttft_ms=NAME"
            )
        self.layout = self._recorded(layouts[0], "gpus" in given)
        self.scenario = Scenario(deployments, settings, self.traffic.block_size)
        self.deployments = list(deployments.used_by(self.layout).values())
        self.gpu = self.deployments[-1].gpu
        self.gpus = deployments.replica_gpus.used_by(self.layout)
        workload = self.traffic.workload(settings.serving, [settings.router])
        self.workload = workload._replace(recorded_replica=trace.observed_replica)
        self.warnings = [
            *trace.warnings,
            *doubts,
            *self._assumptions(given),
            *replica_warnings(self.scenario, [self.layout]),
            *option_warnings(settings, [self.layout]),
        ]

    def simulate(
        self, profile: Profile | None = None, progress: Progress = ignore_progress
    ) -> Outcome:
        """`profile` takes the place of `--cost`."""
        scenario, settings = self.scenario, self.settings
        if profile is not None:
            scenario = Scenario(scenario.deployments, settings, self.traffic.block_size, profile)
        watch, spec = Watch(settings.serving.slo), scenario.spec(self.layout)
        return simulate(self.workload, spec, watch, progress, "Simulating")

    def rejections(self, outcome: Outcome) -> list[str]:
        """A warning, if there are any: the real deployment served them all."""
        found = [
            *rejection_warnings(self.traffic, self.scenario, [self.layout], [outcome]),
            *shed_warnings(self.settings, [self.layout], [outcome]),
        ]
        return [f"{self.name}: {warning}. They are left out of every figure" for warning in found]

    def predict(self, profile: Profile | None = None) -> Service:
        return Service.simulated(self.simulate(profile), self.trace)

    def _recorded(self, layout: Layout, gpus_are_given: bool) -> Layout:
        names = self.trace.replica_names
        if names and not layout.decode and not gpus_are_given:
            return Layout(len(names))
        if len(names) > layout.prefill:
            raise UsageError(
                f"{self.name} names {len(names):,} replicas ({first_few(names, 4)}), and this "
                f"layout has {layout.prefill:,} that prefill: check --gpus, --tp and --layout"
            )
        return layout

    def _assumptions(self, given: Mapping[str, Any]) -> Iterator[str]:
        deployment, trace = self.scenario.colocated.deployment, self.trace
        assumed = {"model": deployment.model.name, "gpu": deployment.gpu.name}
        if not trace.replica_names and not self.layout.decode:
            assumed["gpus"] = f"{self.gpus}, as {counted(self.layout.prefill, 'replica')}"
        if words := [f"{flag(n)} {value}" for n, value in assumed.items() if n not in given]:
            yield f"say what served the log; these are only defaults: {'; '.join(words)}"
        if trace.replica_names:
            if (idle := self.layout.prefill - len(trace.replica_names)) > 0:
                yield (
                    f"the log names no request for {idle:,} of {self.layout.prefill:,} replicas. "
                    "If its replica column names a router, remove that column"
                )
            if unplaced := int((self.observed.replica == NONE).sum()):
                yield f"--router places the {counted(unplaced, 'request')} with no recorded replica"
            elif "router" in given and not self.layout.decode:
                yield "--router has no effect: each request goes to its recorded replica"
        if trace.block_size is None:
            yield "the log has no prompts or block ids, so every prompt is simulated as a miss"


def _as_observed(trace: Trace, settings: Settings) -> tuple[Service, list[str]]:
    observed, warnings = Service.observed(trace), []
    unknown = np.isnan(cached := observed.cached_tokens)
    if unknown.any() and not unknown.all() and not (cached == 0).any():
        observed = observed._replace(cached_tokens=np.nan_to_num(cached))
        warnings.append(
            f"no cached_tokens is 0, and engines leave a 0 out, so that is taken for the "
            f"{counted(int(unknown.sum()), 'request')} without one"
        )
    if has_drawn_starts(trace):
        observed = observed._replace(sent_ms=np.full(len(trace), np.nan))
        if not settings.serving.concurrency:
            warnings.append(
                "the arrivals are made up, so the latencies are those of another load than was "
                "observed; give the log's timestamps, or --concurrency for a closed loop"
            )
    return observed, warnings


def _refuse_other_traffic(settings: Settings) -> None:
    for name, default in (("speedup", 1), ("growth", 1), ("resample", False), ("sessions", None)):
        if getattr(settings.replay, name) != default:
            raise UsageError(f"{flag(name)} makes traffic that the log did not observe")
    if len(settings.caches) > 1:
        raise UsageError("--cache: give the one that served the log")
