"""A log of real traffic, ready to be simulated on the deployment that served it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from kvreplay.arrays import Waits
from kvreplay.config.options import option_names
from kvreplay.cost.profile import Profile
from kvreplay.errors import DataError, UsageError
from kvreplay.evaluate.notices import option_notices, replica_notices, unserved_notices
from kvreplay.experiment.command import worth_naming
from kvreplay.experiment.experiment import Experiment, LoadSettings
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.models import one_model
from kvreplay.experiment.options import RESHAPE_THE_LOAD, RUN_OPTIONS
from kvreplay.experiment.pools import Catalogue
from kvreplay.experiment.resolve import resolve
from kvreplay.experiment.scenario import Scenario
from kvreplay.experiment.sources import read_source, source_names
from kvreplay.experiment.traffic import Traffic
from kvreplay.fit.compare.options import SentOptions
from kvreplay.fit.compare.sent import joined, read_sent
from kvreplay.fit.compare.service import COMPARED_METRICS, Service
from kvreplay.progress import Progress, ignore_progress
from kvreplay.serving.simulate import simulate
from kvreplay.serving.spec import Outcome, Watch, Workload
from kvreplay.trace.model import NONE, Trace
from kvreplay.trace.read.assumed import with_observed_hits
from kvreplay.words.formatting import counted, first_few, flag
from kvreplay.words.notices import Notice, notice


class UntoldDeploymentError(UsageError):
    """The file is a log, and the options do not say what served it."""


class ServedLog:
    def __init__(
        self,
        source: Any,
        options: Mapping[str, Any],
        progress: Progress = ignore_progress,
        *,
        needs_times: bool = False,
    ) -> None:
        """`options` are those of `run`, and `sent`.

        Without `--gpu`, as for a hosted API, only the hits are kept, unless `needs_times`.
        """
        given = {name: value for name, value in options.items() if value is not None}
        self.sent = SentOptions.take({"sent": given.pop("sent", None)}).sent
        if "gpu" not in given:
            given.pop("cost", None)  # no time is compared, and a profile is not the default GPU's
        self.sources, catalogue = source_names(source), Catalogue()
        self.name = first_few(self.sources, 3) or "the log"

        def settle(own: dict[str, Any]) -> tuple[Experiment, dict[str, Any]]:
            experiment = resolve({"layout": "colocated", "follow_turns": False} | own, catalogue)
            _refuse_other_traffic(experiment)
            if len(experiment.layouts) != 1:
                raise UsageError(
                    "--layout: give the one that served the log, as in colocated or 3p5d"
                )
            return experiment, own

        if self.sent is None:
            source, (experiment, given) = one_model(
                source, given, option_names(*RUN_OPTIONS), settle, progress
            )
            trace = read_source(source, experiment.load, progress)
        else:
            experiment, given = settle(given)
            trace = joined(source, read_sent(self.sent, experiment.load, progress))
        if needs_times and trace.has_notice("ttft_may_be_late"):
            trace = replace(trace, observed_ttft_ns=None)
        self.traffic = Traffic(with_observed_hits(trace), experiment.load)
        self.trace = trace = self.traffic.trace
        self.observed, doubts = _as_observed(trace, experiment.load)
        self.measured = np.arange(len(trace)) >= self.traffic.warmup
        if all(np.isnan(self.observed.of(metric)).all() for metric in COMPARED_METRICS):
            raise DataError(
                f"{self.name}: no request has an observed ttft_ms, e2e_ms or cached_tokens. If a "
                "column holds one, name it, as in --column ttft_ms=NAME"
            )
        self.layout = layout = self._recorded(experiment.layouts[0], "gpus" in given)
        untold = self._untold(given)
        has_hits = not np.isnan(self.observed.cached_tokens).all()
        if untold and (needs_times or "gpu" in given or not has_hits):
            raise UntoldDeploymentError(
                f"{self.name} does not say what served it: give " + " and ".join(map(flag, untold))
            )
        if untold:
            unknown = np.full(len(trace), np.nan)
            self.observed = self.observed._replace(ttft_ms=unknown, tpot_ms=unknown, e2e_ms=unknown)
        self.experiment = experiment = replace(
            experiment, layouts=(layout,), engine=experiment.engine.as_measured()
        )
        self.scenario = Scenario(experiment, self.traffic.block_size)
        self.deployments = [pool.deployment for pool in experiment.pools_of(layout)]
        self.gpu, self.gpus = self.deployments[-1].gpu, experiment.gpus(layout)
        workload = self.traffic.workload(experiment.target, [experiment.router])
        workload = workload._replace(recorded_replica=trace.observed_replica)
        self.workload = _after_replies(workload, trace) if workload.is_clocked else workload
        self.notices = [*trace.doubts, *doubts, *self._assumptions(given)]
        self.notices += [*replica_notices(self.scenario, layout), *option_notices(experiment)]
        self.notices += [each for each in experiment.notices if each.code != "gpus_left_idle"]

    def simulate(
        self, profile: Profile | None = None, progress: Progress = ignore_progress
    ) -> Outcome:
        """Simulate the log. `profile` takes the place of `--cost`."""
        scenario = self.scenario
        if profile is not None:
            scenario = Scenario(self.experiment.with_profile(profile), self.traffic.block_size)
        watch, spec = Watch(self.experiment.target.slo), scenario.spec(self.layout)
        return simulate(self.workload, spec, watch, progress, "Simulating")

    def rejections(self, outcome: Outcome) -> list[Notice]:
        """Warn of requests that the simulation did not serve, as the real deployment did."""
        found = unserved_notices(self.traffic, self.scenario, {self.layout: outcome})
        return [notice("not_served", why=each).about(self.name) for each in found]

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

    def _untold(self, given: Mapping[str, Any]) -> list[str]:
        """The options that describe the deployment, and that nothing but a default would set."""
        knows_replicas = self.trace.replica_names or self.layout.decode
        names = ("model", "gpu") if knows_replicas else ("model", "gpu", "gpus")
        return [name for name in names if name not in given]

    def _assumptions(self, given: Mapping[str, Any]) -> Iterator[Notice]:
        deployment, trace = self.scenario.first.deployment, self.trace
        assumed = {"model": deployment.model.name, "gpu": deployment.gpu.name}
        assumed["gpus"] = f"{self.gpus}, as {counted(self.layout.prefill, 'replica')}"
        if words := [f"{flag(name)} {assumed[name]}" for name in self._untold(given)]:
            yield notice("deployment_assumed", defaults="; ".join(words))
        if trace.replica_names:
            if (idle := self.layout.prefill - len(trace.replica_names)) > 0:
                yield notice("idle_replicas", count=idle, replicas=self.layout.prefill)
            if unplaced := int((self.observed.replica == NONE).sum()):
                yield notice("router_places_some", count=unplaced)
            elif "router" in given and not self.layout.decode:
                yield notice("router_unused")
        if trace.block_size is None:
            yield notice("log_has_no_ids")


def _after_replies(workload: Workload, trace: Trace) -> Workload:
    """A prompt that has a reply waits for it, or a slow simulation would seem to miss it."""
    if trace.repeated_by is None or trace.observed_e2e_ns is None:
        return workload
    ended_ns = trace.arrival_ns + trace.observed_e2e_ns
    had_ended = (trace.observed_e2e_ns != NONE) & (ended_ns <= trace.arrival_ns[trace.repeated_by])
    earlier = np.flatnonzero((trace.repeated_by != NONE) & had_ended)
    later, arrival = trace.repeated_by[earlier], workload.arrival
    as_logged = Waits.of(later, np.zeros_like(later), arrival[later] - arrival[0], from_send=True)
    return workload._replace(waits=Waits.joined(Waits.of(later, earlier, 0), as_logged))


def _as_observed(trace: Trace, load: LoadSettings) -> tuple[Service, list[Notice]]:
    observed, warnings = Service.observed(trace), []
    if trace.has_notice("arrivals_made_up"):
        observed = observed._replace(sent_ms=np.full(len(trace), np.nan))
        if not load.clients:
            warnings.append(notice("load_not_observed"))
    return observed, warnings


def _refuse_other_traffic(experiment: Experiment) -> None:
    for name in worth_naming(experiment.options, *RUN_OPTIONS):
        if name in RESHAPE_THE_LOAD:
            raise UsageError(f"{flag(name)} makes traffic that the log did not observe")
    if len(experiment.caches) > 1:
        raise UsageError("--cache: give the one that served the log")
