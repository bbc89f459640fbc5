"""The fewest misses that a deployment can have, whatever its router, scheduler and caches do.

The tokens of a prompt beyond its ceiling were in no earlier prompt, so whichever request computes
them does so after this one arrives, and in order. They take at least the table's best rate, in any
chunks and beside any other work. Likewise, each later token takes at least the shortest step that
reads its context.
"""

from fractions import Fraction

import numpy as np

from kvreplay.arrays import Floats, Ints
from kvreplay.config.slo import Slo
from kvreplay.cost.table import StepTable
from kvreplay.evaluate.judge import worst_share
from kvreplay.experiment.layouts import Layout
from kvreplay.plugins.loading import Plugin
from kvreplay.serving.clock import TICKS_PER_S
from kvreplay.serving.replica.footprint import never_fits
from kvreplay.serving.spec import ClusterSpec, Workload, class_numbers, limits_s

_ROUNDING = 0.999  # the simulator rounds each term to a tick
_TICK_S = 1 / TICKS_PER_S


class Bound:
    def __init__(
        self, workload: Workload, ceiling_tokens: Ints, spec: ClusterSpec, slo: Slo
    ) -> None:
        prompt, output = workload.input_tokens, workload.output_tokens
        decoder, prefillers = spec.pools[-1], spec.pools if spec.local_prefill else spec.pools[:1]
        # With arrivals that depend on completions, the trace's order says nothing.
        work_s = gap_s = front_end_s = np.zeros(len(prompt))
        if spec.cost is None:  # nothing is known of a plug-in's times
            cached = ceiling_tokens if workload.is_clocked else prompt
            work_s = np.min(
                [least_prefill_s(each.table, prompt, cached) for each in prefillers], axis=0
            )
            gap_s = _gap_s(decoder.table, prompt, output)
            tables = (pool.table for pool in spec.pools)
            front_end_s = np.min([t.front_end_s + t.front_end_token_s * prompt for t in tables], 0)
        self.rejected = never_fits(spec, workload.block_size, prompt, output)
        ttft_s, tpot_s = limits_s(slo, workload.classes)
        too_slow = (work_s + front_end_s) * _ROUNDING > ttft_s
        too_slow |= gap_s * _ROUNDING > tpot_s
        self.hopeless = too_slow | self.rejected
        if workload.period:  # which requests are sent depends on the deployment
            self.hopeless, work_s = np.zeros_like(too_slow), np.zeros_like(work_s)
        measured = slice(workload.warmup_requests, None)
        self._requests = len(prompt[measured])
        class_of = class_numbers(workload.classes, len(prompt))
        self.least_missed_at_any_size = worst_share(self.hopeless[measured], class_of[measured])
        self._least_work_s = np.cumsum(np.sort(work_s[measured][~self.hopeless[measured]]))
        span_s = int(np.ptp(workload.arrival[measured])) * _TICK_S
        self._window_s = (span_s + float(ttft_s.max())) / _ROUNDING
        self._roles_may_change = isinstance(spec.router, Plugin)

    def least_missed(self, layout: Layout) -> Fraction:
        """The prefills that meet the TTFT limit must also fit, together, in the trace's span."""
        replicas = layout.prefill + layout.decode * (layout.conditional or self._roles_may_change)
        most_met = np.searchsorted(self._least_work_s, replicas * self._window_s, side="right")
        return max(1 - Fraction(int(most_met), self._requests), self.least_missed_at_any_size)


def least_prefill_s(table: StepTable, prompt: Ints, cached: Ints) -> Floats:
    new = (prompt - cached).astype(np.float64)
    pairs = new * cached + new * (new + 1) / 2
    seconds: Floats = new * _best_token_s(table.time.tokens) + pairs * table.time.full.pair
    if pooled := table.data_parallel:  # at best, the ranks share the work evenly
        return seconds / pooled.ranks + new * _best_token_s(pooled.tokens)
    return seconds * max(table.stage_shares)  # at best, the slowest stage never waits


def _best_token_s(step_s: Floats) -> float:
    return float(np.min(step_s[1:] / np.arange(1, len(step_s))))


def _gap_s(table: StepTable, prompt: Ints, output: Ints) -> Floats:
    """A lower bound on each request's mean time between tokens."""
    time = table.time
    mixed_s = time.tokens[1:].min() + time.sampled[1:].min() + time.beside_prefill.fixed[1:].min()
    fixed_s = min(time.decode.fixed[1:].min(), mixed_s)
    if pooled := table.data_parallel:
        fixed_s += min(pooled.tokens[1:].min(), pooled.decodes[1:].min())
    reads_s = (each.context[1:] + each.longest[1:] for each in (time.decode, time.beside_prefill))
    read_s = min(each.min() for each in reads_s) - 2 * _TICK_S
    return np.where(output > 1, fixed_s + read_s * (prompt + output / 2), 0.0)
