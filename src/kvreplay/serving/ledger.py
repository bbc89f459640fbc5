"""What a simulation writes down."""

# Compiled by mypyc.
import numpy as np
from librt.vecs import append, vec
from mypy_extensions import i64

from kvreplay.cache.extent import NONE
from kvreplay.cache.replay import as_array
from kvreplay.serving.batch import Batch
from kvreplay.serving.clock import LAST_TICK
from kvreplay.serving.histogram import Histogram
from kvreplay.serving.job import Job
from kvreplay.serving.spec import Outcome, Watch


def filled(length: i64, value: i64) -> vec[i64]:
    return vec[i64](np.full(length, value, dtype=np.int64))


class Ledger:
    """`Outcome` says what each field means."""

    def __init__(self, requests: i64, replicas: i64, tiers: i64, watch: Watch) -> None:
        self.slo_ttft = float(watch.slo_ttft_s) * 1e12
        self.slo_tpot = float(watch.slo_tpot_s) * 1e12
        self.most_misses: i64 = watch.most_misses if watch.most_misses >= 0 else requests
        self.steps_from: i64 = min(round(watch.steps_from_s * 1e12), LAST_TICK)
        self.steps_until: i64 = min(round(watch.steps_until_s * 1e12), LAST_TICK)
        self.arrival = filled(requests, NONE)
        self.first_token = filled(requests, NONE)
        self.finish = filled(requests, NONE)
        self.queue = filled(requests, 0)
        self.transfer = filled(requests, 0)
        self.prefill = filled(requests, 0)
        self.cached_tokens = filled(requests, 0)
        self.replica = filled(requests, NONE)
        self.decode_replica = filled(requests, NONE)
        self.met_slo = filled(requests, 0)
        self.compute_bound = filled(replicas, 0)
        self.memory_bound = filled(replicas, 0)
        self.tier_tokens = filled(tiers, 0)
        self.largest_batch: i64 = 0
        self.front_end_s = 0.0
        self.preemptions: i64 = 0
        self.once_cached_tokens: i64 = 0
        self.elsewhere_tokens: i64 = 0
        self.gaps = Histogram()
        self.steps = vec[i64]()
        self.closed: i64 = 0
        self.misses: i64 = 0

    def rejected(self, job: Job) -> None:
        self.arrival[job.index] = job.arrival
        self.closed += 1
        self.misses += 1 if job.measured else 0

    def completed(self, job: Job, front_end: i64) -> None:
        row = job.index
        self.arrival[row] = job.arrival
        self.first_token[row] = job.first_token + front_end
        self.finish[row] = job.last_token + front_end
        self.queue[row] = job.queue
        self.transfer[row] = job.transfer
        self.prefill[row] = job.prefill
        self.cached_tokens[row] = job.cached_tokens
        self.replica[row] = job.prefill_replica
        self.decode_replica[row] = job.replica
        self.closed += 1
        if job.measured:
            self.front_end_s += float(front_end) / 1e12
        ttft, decode = self.first_token[row] - job.arrival, job.last_token - job.first_token
        gaps = max(0, job.output - 1)
        if float(ttft) <= self.slo_ttft and float(decode) <= self.slo_tpot * float(gaps):
            self.met_slo[row] = 1
        elif job.measured:
            self.misses += 1

    def worked(self, replica: i64, start: i64, end: i64, steps: i64, batch: Batch) -> None:
        self.largest_batch = max(self.largest_batch, batch.decodes)
        if batch.memory_bound:
            self.memory_bound[replica] += end - start
        else:
            self.compute_bound[replica] += end - start
        if start < self.steps_until and end > self.steps_from:
            bound: i64 = 1 if batch.memory_bound else 0
            for value in (replica, start, end, steps, batch.decodes, batch.new, bound):
                self.steps = append(self.steps, value)

    def outcome(self, leaked_blocks: int) -> Outcome:
        return Outcome(
            gave_up=self.misses > self.most_misses,
            arrival=as_array(self.arrival),
            first_token=as_array(self.first_token),
            finish=as_array(self.finish),
            queue=as_array(self.queue),
            transfer=as_array(self.transfer),
            prefill=as_array(self.prefill),
            cached_tokens=as_array(self.cached_tokens),
            replica=as_array(self.replica),
            decode_replica=as_array(self.decode_replica),
            met_slo=as_array(self.met_slo),
            compute_bound=as_array(self.compute_bound),
            memory_bound=as_array(self.memory_bound),
            leaked_blocks=leaked_blocks,
            largest_batch=self.largest_batch,
            front_end_s=self.front_end_s,
            preemptions=self.preemptions,
            tier_tokens=as_array(self.tier_tokens),
            once_cached_tokens=self.once_cached_tokens,
            elsewhere_tokens=self.elsewhere_tokens,
            gap_counts=as_array(self.gaps.counts),
            steps=as_array(self.steps).reshape(-1, 7),
        )
