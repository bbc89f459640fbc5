"""A log of real traffic as something to fit a profile to, and to score one on."""

from typing import NamedTuple

import numpy as np

from kvreplay.arrays import Bools, Floats, Ints
from kvreplay.cost.accuracy import load_of
from kvreplay.cost.profile import Profile, ReplicaLoad
from kvreplay.errors import DataError
from kvreplay.fit.calibration.measurement import METRICS, Measurement
from kvreplay.fit.compare.agreement import (
    agreements,
    best_known_hits,
    best_known_load,
    equal_bands,
)
from kvreplay.fit.compare.log import ServedLog
from kvreplay.fit.compare.parts import check_hits
from kvreplay.fit.compare.service import LATENCY_METRICS, Service
from kvreplay.fit.compare.summary import Agreements
from kvreplay.words.notices import Notice

FITTED_SHARE = 0.7  # of the requests, from the first; the rest show the fit's error
_LEAST_REQUESTS = 10
_SIZE_BANDS, _LOAD_BANDS = 5, 3
_REQUESTS_A_POINT = 20  # a group of so many weighs as much as a benchmark does


class _Groups(NamedTuple):
    """Like requests, whose mean of one metric is fitted.

    One request's latency turns on which step it happened to meet, so only means move smoothly.
    """

    metric: str
    requests: Bools
    group: Ints  # of each of those

    def totals(self, service: Service) -> Floats:
        return np.bincount(self.group, service.of(self.metric)[self.requests]).astype(np.float64)


class LogFit:
    def __init__(self, log: ServedLog, start: Profile) -> None:
        self.log, observed, trace = log, log.observed, log.trace
        outcome = log.simulate(start)
        self.warnings = log.rejections(outcome)
        self.before = before = Service.simulated(outcome, trace)
        timed = log.measured & ~np.isnan(before.e2e_ms + np.fmax(observed.ttft_ms, observed.e2e_ms))
        if timed.sum() < _LEAST_REQUESTS:
            raise DataError(
                f"{log.name}: a fit needs at least {_LEAST_REQUESTS} requests that were served "
                f"and have an observed ttft_ms or e2e_ms; it has {timed.sum()}"
            )
        self.fitted = timed & (np.cumsum(timed) <= FITTED_SHARE * timed.sum())
        self.held_out = timed & ~self.fitted
        sizes: dict[str, Floats | Ints] = {
            "ttft_ms": trace.input_tokens - best_known_hits(observed, before),
            "tpot_ms": trace.input_tokens + trace.output_tokens / 2,
            "e2e_ms": trace.output_tokens,
        }
        load, self._groups = best_known_load(observed, before), []
        for metric, size in sizes.items():
            known = self.fitted & ~np.isnan(observed.of(metric) + before.of(metric))
            if metric == "e2e_ms":  # elsewhere it follows from the other two
                known &= np.isnan(observed.ttft_ms)
            if known.any():
                cell = equal_bands(size, known, _SIZE_BANDS) * _LOAD_BANDS
                cell += equal_bands(load, known, _LOAD_BANDS)
                group = np.unique(cell[known], return_inverse=True)[1]
                self._groups.append(_Groups(metric, known, group))
        members = np.concatenate([np.bincount(each.group) for each in self._groups])
        self.weights: Floats = np.minimum(members / _REQUESTS_A_POINT, 1.0)

    def errors(self, profile: Profile) -> Floats:
        """The log of each group's predicted mean over its observed one."""
        predicted = self.log.predict(profile)
        ratios = [each.totals(predicted) / each.totals(self.log.observed) for each in self._groups]
        errors: Floats = np.log(np.concatenate(ratios))
        return errors

    def score(self, profile: Profile) -> "LogScore":
        log, trace = self.log, self.log.trace
        after = log.predict(profile)
        busiest = best_known_load(log.observed, after)[self.fitted].max()
        decoder, lengths = log.deployments[-1], (trace.input_tokens, trace.output_tokens)
        ranks = (log.layout.decode or log.layout.prefill) * decoder.sharding.attention_ranks
        return LogScore(
            name=log.name,
            fitted=int(self.fitted.sum()),
            held_out=int(self.held_out.sum()),
            before=agreements(log.observed, self.before, self.held_out),
            after=agreements(log.observed, after, self.held_out),
            hits_are_off=bool(check_hits(log, after, self.fitted).is_off),
            longest_context=int((trace.input_tokens + trace.output_tokens)[self.fitted].max()),
            load=load_of(decoder, *lengths, -(-int(busiest) // ranks), log.layout.decode > 0),
        )


class LogScore(NamedTuple):
    name: str
    fitted: int  # requests
    held_out: int
    before: Agreements  # on those held out
    after: Agreements
    hits_are_off: bool
    longest_context: int
    load: ReplicaLoad

    def misfit(self, fitted: bool) -> float:
        """The mean of the logs by which the held-out means are off."""
        known = (self.after if fitted else self.before).known()
        errors = [found.error_of_mean for name, found in known.items() if name in LATENCY_METRICS]
        return float(np.abs(np.log1p(errors)).mean()) if errors else 0.0


def as_measurement(log: ServedLog) -> tuple[Measurement, dict[str, float], list[Notice]]:
    """The row that sums the log up, the prediction of each of its figures, and warnings."""
    outcome = log.simulate()
    found = agreements(log.observed, Service.simulated(outcome, log.trace), log.measured).known()
    observed, predicted = (
        {
            name: getattr(found[metric], f"{side}_{statistic}")
            for metric in LATENCY_METRICS
            for statistic in ("mean", "p50", "p90", "p99")
            if metric in found and (name := metric.replace("_", f"_{statistic}_")) in METRICS
        }
        for side in ("observed", "predicted")
    )
    deployment, trace = log.deployments[-1], log.trace
    row = Measurement(
        id=log.name,
        source="log",
        model=deployment.model.name,
        gpu=deployment.gpu.name,
        engine=deployment.options.engine,
        mode="disagg" if log.layout.decode else "colocated",
        load=log.name,  # no other row has this load, so none is ranked against it
        isl=float(trace.input_tokens.mean()),
        osl=float(trace.output_tokens.mean()),
        **observed,
    )
    return row, predicted, log.rejections(outcome)
