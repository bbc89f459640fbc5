"""How long a step takes, from the cost model's table and the sums of its batch."""

# Compiled by mypyc.

from collections.abc import Callable
from operator import index
from typing import Any, Final

from librt.vecs import vec
from mypy_extensions import i64

from kvreplay.cache.vectors import as_vector
from kvreplay.cost.table import DecodeTerms, StepTable, StepTerms
from kvreplay.errors import UsageError
from kvreplay.plugins.answers import failure, illegal, number
from kvreplay.plugins.interfaces import DEFAULT_SECONDS, CostModel, Step
from kvreplay.serving.clock import ticks
from kvreplay.serving.replica.batch import Batch
from kvreplay.serving.spec import PictureWork, ReplicaSpec

# Of a step that a user describes.
LONGEST_CONTEXT: Final = 10**8
MOST_REQUESTS: Final = 1 << 20


class DecodeSums:
    def __init__(self, terms: DecodeTerms) -> None:
        self.fixed = vec[float](terms.fixed)
        self.context = vec[float](terms.context)
        self.local = vec[float](terms.local)
        self.longest = vec[float](terms.longest)
        # Each term is rounded, so that a step's time is the same in any decode run.
        self.fixed_ticks = _rounded(self.fixed)
        self.context_ticks = _rounded(self.context)
        self.local_ticks = _rounded(self.local)
        self.longest_ticks = _rounded(self.longest)

    def seconds(self, batch: Batch) -> float:
        d = batch.decodes
        fixed, context = self.fixed[d], self.context[d] * float(batch.context)
        return (
            fixed
            + context
            + self.local[d] * float(batch.local)
            + self.longest[d] * float(batch.longest)
        )

    def base(self, batch: Batch) -> i64:
        d = batch.decodes
        fixed, context = self.fixed_ticks[d], self.context_ticks[d] * batch.context
        return (
            fixed
            + context
            + self.local_ticks[d] * batch.local
            + self.longest_ticks[d] * batch.longest
        )

    def checked_base(self, batch: Batch) -> i64:
        ticks(self.seconds(batch))  # refuses what would overflow
        return self.base(batch)

    def over(self, batch: Batch, steps: i64) -> float:
        """Summed over a run of steps, of which this is the first."""
        d = batch.decodes
        slope = self.context[d] * float(d) + self.local[d] * float(batch.growing) + self.longest[d]
        return float(steps) * (self.seconds(batch) + slope * float(steps - 1) / 2.0)

    def slope(self, batch: Batch) -> i64:
        d = batch.decodes
        return (
            self.context_ticks[d] * d + self.local_ticks[d] * batch.growing + self.longest_ticks[d]
        )


def _rounded(times_s: vec[float]) -> vec[i64]:
    """One that passes the clock's limit is refused when a step would take it."""
    return vec[i64]([ticks(max(-86_400.0, min(seconds, 86_400.0))) for seconds in times_s])


class StepSums:
    def __init__(self, terms: StepTerms, overlap: bool) -> None:
        self.decode = DecodeSums(terms.decode)
        self.beside_prefill: Final = DecodeSums(terms.beside_prefill)
        self.tokens = vec[float](terms.tokens)
        self.sampled = vec[float](terms.sampled)
        self.full = vec[float]([float(term) for term in terms.full])
        self.local = vec[float]([float(term) for term in terms.local])
        self.overlap = overlap

    def with_prefill(self, batch: Batch) -> float:
        dense = self.tokens[batch.tokens()] + self.sampled[batch.decodes + batch.prefills_done]
        attention = self._attention(self.full, batch.pairs, batch.reads, batch.new)
        if batch.window > 0:
            attention += self._attention(
                self.local, batch.local_pairs, batch.local_reads, batch.new
            )
        return dense + self.beside_prefill.seconds(batch) + attention

    def _attention(self, terms: vec[float], pairs: float, reads: i64, new: i64) -> float:
        compute = terms[0] * pairs + terms[3] * float(reads - new)
        memory = terms[1] * float(reads) + terms[2] * float(new)
        return max(compute, memory) if self.overlap else compute + memory


class StepTimer:
    def __init__(self, table: StepTable, max_batch_tokens: i64, lists_chunks: bool = False) -> None:
        self.table = table
        self.max_batch_tokens = max_batch_tokens
        self.lists_chunks = lists_chunks
        self.time: Final = StepSums(table.time, overlap=True)
        self.excess: Final = StepSums(table.excess, overlap=False)
        self.prefill_floor_s: float = table.prefill_floor_s
        self.front_end_s: float = table.front_end_s
        self.front_end_token_s: float = table.front_end_token_s
        self.hand_over_s: float = table.hand_over_s
        self.hand_over_token_s: float = table.hand_over_token_s
        self.arrival_steps: float = table.arrival_steps
        self.hand_over_steps: float = table.hand_over_steps
        self.graph_tokens: i64 = table.graph_tokens
        self.graph_floor_s: float = table.graph_floor_s
        pooled = table.data_parallel
        self.is_data_parallel = pooled is not None
        self.pooled_tokens = vec[float]([] if pooled is None else pooled.tokens)
        self.pooled_decodes = vec[float]([] if pooled is None else pooled.decodes)
        self.least_prefill = vec[float]([] if pooled is None else pooled.least_prefill)
        self.least_decode = vec[float]([] if pooled is None else pooled.least_decode)
        self.lone_chunk = Batch(table, lists_chunks)
        self.last_prompt: i64 = 0
        self.last_token_s = 0.0
        # By request, where the trace has pictures.
        self.pictures_start = vec[i64]()
        self.pictures_end = vec[i64]()
        self.pictures_s = vec[float]()

    def see(self, pictures: PictureWork, flop_s: float) -> None:
        self.pictures_start = as_vector(pictures.start)
        self.pictures_end = as_vector(pictures.end)
        self.pictures_s = vec[float]([float(flops * flop_s) for flops in pictures.flops.tolist()])

    def add_pictures(self, batch: Batch, low: i64, high: i64) -> None:
        """Those between these tokens of the batch's request. The encoder runs before the step."""
        request = batch.request
        if 0 <= request < len(self.pictures_s):
            start, end = self.pictures_start[request], self.pictures_end[request]
            if (tokens := min(high, end) - max(low, start)) > 0:
                batch.encoder_s += self.pictures_s[request] * float(tokens) / float(end - start)

    def new_batch(self) -> Batch:
        return Batch(self.table, self.lists_chunks)

    def time_of(self, batch: Batch) -> tuple[i64, i64, i64, bool]:
        """(base, slope, steps, memory-bound): repeat i < steps takes base + slope * i ticks."""
        return self._by_table(batch)

    def seconds_of(self, step: Step) -> float:
        return float(self.time_of(self._batch_of(step))[0]) / 1e12

    def table_seconds(self, step: Step) -> float:
        return float(self._by_table(self._batch_of(step))[0]) / 1e12

    def _batch_of(self, step: Step) -> Batch:
        """Each chunk ends its prompt, contexts are equal, and ranks take the requests in turn."""
        chunks, decodes, context = _checked(step)
        ranks = self.table.data_parallel.ranks if self.table.data_parallel else 1
        whole, parts = self.new_batch(), [self.new_batch() for _ in range(ranks)]
        for place, (cached, new) in enumerate(chunks):
            parts[place % ranks].add_chunk(cached, new, cached + new)
        for place in range(decodes):
            parts[(len(chunks) + place) % ranks].add_decode((context + place) // decodes)
        most_tokens, most_seqs = len(self.time.tokens) - 1, len(self.time.decode.fixed) - 1
        for part in parts:
            if (part.new > 0 and part.tokens() > most_tokens) or (
                part.decodes + part.prefills_done > most_seqs
            ):
                raise UsageError(
                    f"{step!r:.200} is more than the {most_tokens:,} tokens and {most_seqs:,} "
                    "requests that a step can have; raise --max-batch-tokens or --max-seqs"
                )
        whole.parts = parts
        whole.add_up_parts()
        return whole

    def _by_table(self, batch: Batch) -> tuple[i64, i64, i64, bool]:
        if batch.new > 0:
            duration = max(1, ticks(self._with_prefill(batch)))
            batch.excess_s = self.excess.with_prefill(batch)
            return duration, 0, 1, batch.excess_s <= 0.0
        base, slope, steps = self._decode_line(batch)
        excess, drift = self.excess.decode.checked_base(batch), self.excess.decode.slope(batch)
        memory_bound = excess <= 0
        # Stop where the steps cross the ridge, so that a decode run is all of one kind.
        if memory_bound and drift > 0:
            steps = min(steps, -excess // drift + 1)
        elif not memory_bound and drift < 0:
            steps = min(steps, (excess - 1) // -drift + 1)
        return max(1, base), slope, steps, memory_bound

    def prefill_alone(self, request: i64, cached: i64, context: i64) -> i64:
        """The time of a prefill on an idle replica, summed over its chunks."""
        total: i64 = 0
        while cached < context:
            new, duration, _ = self._next_chunk(request, cached, context)
            cached += new
            total += duration
        return total

    def token_s(self, request: i64, prompt: i64) -> float:
        """A prompt token's share of the prefill, with nothing cached."""
        if prompt != self.last_prompt:
            self.last_prompt = prompt
            self.last_token_s = float(self.prefill_alone(request, 0, prompt)) / 1e12 / float(prompt)
        return self.last_token_s

    def is_memory_bound(self, request: i64, cached: i64, context: i64) -> bool:
        """Whether a prefill is one step, and a memory-bound one."""
        new, _, memory_bound = self._next_chunk(request, cached, context)
        return cached + new == context and memory_bound

    def front_end(self, prompt: i64, handed_over: bool = False) -> i64:
        duration = ticks(self.front_end_s + self.front_end_token_s * float(prompt))
        if handed_over:
            duration += ticks(self.hand_over_s + self.hand_over_token_s * float(prompt))
        return duration

    def unseen(self, step_ticks: i64, handed_over: bool) -> i64:
        """How long a replica whose steps take so long leaves a request that comes to it unseen."""
        steps = self.hand_over_steps if handed_over else self.arrival_steps
        return ticks(steps * float(step_ticks) / 1e12)

    def _with_prefill(self, batch: Batch) -> float:
        if self.is_data_parallel:
            seconds = 0.0
            most_tokens: i64 = 0
            for part in batch.parts:
                if part.tokens() > 0:
                    seconds = max(seconds, self.time.with_prefill(part))
                    most_tokens = max(most_tokens, part.tokens())
            seconds += self.pooled_tokens[batch.tokens()]
            seconds = max(seconds, self.least_prefill[most_tokens])
        else:
            seconds, most_tokens = self.time.with_prefill(batch), batch.tokens()
        return batch.encoder_s + max(
            seconds, self.prefill_floor_s if most_tokens > self.graph_tokens else self.graph_floor_s
        )

    def _decode_line(self, batch: Batch) -> tuple[i64, i64, i64]:
        """(base, slope, steps) of the slowest rank or the exchange, while that is slowest."""
        decode, steps = self.time.decode, batch.linear_steps
        if not self.is_data_parallel:
            return decode.checked_base(batch), decode.slope(batch), steps
        base: i64 = 0
        slope: i64 = 0
        steepest: i64 = 0
        most_decodes: i64 = 0
        for part in batch.parts:
            if part.decodes > 0:
                own_base, own_slope = decode.checked_base(part), decode.slope(part)
                steepest = max(steepest, own_slope)
                most_decodes = max(most_decodes, part.decodes)
                if own_base > base:
                    base, slope = own_base, own_slope
        pooled = ticks(self.pooled_decodes[batch.decodes])
        if (least := ticks(self.least_decode[most_decodes]) - pooled) > base:
            base, slope = least, 0
        if steepest > slope:
            for part in batch.parts:
                gain = decode.slope(part) - slope
                if gain > 0:
                    steps = min(steps, (base - decode.base(part)) // gain + 1)
        return base + pooled, slope, steps

    def _next_chunk(self, request: i64, cached: i64, context: i64) -> tuple[i64, i64, bool]:
        """Its tokens, its ticks and whether it is memory-bound, on an idle replica."""
        new, batch = min(context - cached, self.max_batch_tokens), self.lone_chunk
        batch.clear()
        batch.request = request
        batch.add_chunk(cached, new, context)
        self.add_pictures(batch, cached, cached + new)
        duration, _, _, memory_bound = self.time_of(batch)
        return new, duration, memory_bound


class PluginStepTimer(StepTimer):
    """Takes times from a user's `CostModel`; the table still says what bounds a step."""

    def __init__(self, spec: ReplicaSpec, plugin: CostModel) -> None:
        super().__init__(spec.table, spec.max_batch_tokens, lists_chunks=True)
        self.gpus: int = spec.gpus
        self.plugin = plugin
        self.asked: Step | None = None
        self.asked_s = 0.0  # by the table, which knows more of that step than a `Step` says

    def time_of(self, batch: Batch) -> tuple[i64, i64, i64, bool]:
        base, _, _, memory_bound = self._by_table(batch)
        self.asked = step = Step(tuple(batch.chunks), batch.decodes, batch.context, self.gpus)
        self.asked_s = float(base) / 1e12
        seconds = plugin_seconds(self.plugin, step, batch.request, self.table_seconds)
        return max(1, ticks(seconds)), 0, 1, memory_bound

    def table_seconds(self, step: Step) -> float:
        return self.asked_s if step is self.asked else super().table_seconds(step)


def _checked(step: Any) -> tuple[list[tuple[int, int]], int, int]:
    try:
        chunks = [(index(cached), index(new)) for cached, new in step.prefills]
        decodes, context = index(step.decodes), index(step.decode_context)
        is_work = all(0 <= cached < cached + new <= LONGEST_CONTEXT for cached, new in chunks)
        is_work = is_work and 0 <= decodes <= context <= decodes * LONGEST_CONTEXT
        if is_work and 0 < len(chunks) + decodes <= MOST_REQUESTS:
            return chunks, decodes, context
    except (AttributeError, TypeError, ValueError):
        pass
    raise UsageError(
        "expected a Step with whole (cached, new) pairs in prefills, or decodes with a "
        f"decode_context of at least a token each; got {step!r:.200}"
    )


def plugin_seconds(
    plugin: CostModel, step: Step, request: int, default: Callable[[Step], float]
) -> float:
    before = DEFAULT_SECONDS.set(default)
    try:
        answer = plugin.seconds(step)
    except Exception as error:
        raise failure(plugin, request, error) from error
    finally:
        DEFAULT_SECONDS.reset(before)
    seconds: float = number(plugin, request, answer)
    if not 0.0 < seconds <= 86_400.0:
        raise illegal(plugin, request, answer, "seconds above 0, and at most a day")
    return seconds
