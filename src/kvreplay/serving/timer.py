"""How long a step takes, from the cost model's table and the sums of its batch."""

# Compiled by mypyc.

from librt.vecs import vec
from mypy_extensions import i64

from kvreplay.cost.table import DecodeTerms, StepTable, StepTerms
from kvreplay.serving.batch import Batch
from kvreplay.serving.clock import ticks


def _ceil_div(n: i64, d: i64) -> i64:
    return (n + d - 1) // d


class Decodes:
    def __init__(self, terms: DecodeTerms) -> None:
        self.fixed = vec[float](terms.fixed)
        self.context = vec[float](terms.context)
        self.local = vec[float](terms.local)

    def seconds(self, batch: Batch) -> float:
        d = batch.decodes
        fixed, context = self.fixed[d], self.context[d] * float(batch.context)
        return fixed + context + self.local[d] * float(batch.local)

    def base(self, batch: Batch) -> i64:
        """Each term is rounded, so that a step's time is the same in any stretch."""
        d = batch.decodes
        fixed, context = ticks(self.fixed[d]), ticks(self.context[d]) * batch.context
        return fixed + context + ticks(self.local[d]) * batch.local

    def slope(self, batch: Batch) -> i64:
        d = batch.decodes
        return ticks(self.context[d]) * d + ticks(self.local[d]) * batch.growing


class Terms:
    def __init__(self, terms: StepTerms, overlap: bool) -> None:
        self.decode = Decodes(terms.decode)
        self.beside_prefill = Decodes(terms.beside_prefill)
        self.tokens = vec[float](terms.tokens)
        self.sampled = vec[float](terms.sampled)
        self.full = vec[float]([float(term) for term in terms.full])
        self.local = vec[float]([float(term) for term in terms.local])
        self.overlap = overlap

    def with_prefill(self, batch: Batch, attention_share: float = 1.0) -> float:
        dense = self.tokens[batch.tokens()] + self.sampled[batch.decodes + batch.prefills_done]
        full = self._attention(self.full, batch.pairs, batch.reads, batch.new)
        local = self._attention(self.local, batch.local_pairs, batch.local_reads, batch.new)
        return dense + self.beside_prefill.seconds(batch) + (full + local) * attention_share

    def _attention(self, terms: vec[float], pairs: float, reads: i64, new: i64) -> float:
        compute = terms[0] * pairs + terms[3] * float(reads - new)
        memory = terms[1] * float(reads) + terms[2] * float(new)
        return max(compute, memory) if self.overlap else compute + memory


class Timer:
    def __init__(self, table: StepTable, max_batch_tokens: i64, lists_chunks: bool = False) -> None:
        self.table = table
        self.max_batch_tokens = max_batch_tokens
        self.lists_chunks = lists_chunks
        self.time = Terms(table.time, overlap=True)
        self.excess = Terms(table.excess, overlap=False)
        self.prefill_floor_s: float = table.prefill_floor_s
        self.front_end_s: float = table.front_end_s
        self.front_end_token_s: float = table.front_end_token_s
        self.hand_over_s: float = table.hand_over_s
        self.graph_tokens: i64 = table.graph_tokens
        self.ranks: i64 = 1
        self.rank_tokens = vec[float]()
        if table.data_parallel is not None:
            self.ranks = table.data_parallel.ranks
            self.rank_tokens = vec[float](table.data_parallel.tokens)
        self.trial = Batch(table, lists_chunks)
        self.last_prompt: i64 = 0
        self.last_token_s = 0.0

    def new_batch(self) -> Batch:
        return Batch(self.table, self.lists_chunks)

    def price(self, batch: Batch) -> None:
        if batch.new > 0:
            floor_s = self.prefill_floor_s if batch.tokens() > self.graph_tokens else 0.0
            batch.base = max(1, ticks(max(self._with_prefill(batch), floor_s)))
            batch.slope = 0
            batch.steps = 1
            batch.memory_bound = self.excess.with_prefill(batch) <= 0.0
            return
        ticks(self.time.decode.seconds(batch))  # refuses what would overflow below
        batch.base = max(1, self.time.decode.base(batch))
        batch.slope = self.time.decode.slope(batch)
        excess, drift = self.excess.decode.base(batch), self.excess.decode.slope(batch)
        batch.memory_bound = excess <= 0
        # Stop where the steps cross the ridge, so that a stretch is all of one kind.
        if batch.memory_bound and drift > 0:
            batch.steps = min(batch.steps, -excess // drift + 1)
        elif not batch.memory_bound and drift < 0:
            batch.steps = min(batch.steps, (excess - 1) // -drift + 1)

    def prefill_alone(self, request: i64, cached: i64, context: i64) -> i64:
        """The time of a prefill on an idle replica, summed over its chunks."""
        total: i64 = 0
        while cached < context:
            cached += self._try_chunk(request, cached, context)
            total += self.trial.base
        return total

    def token_s(self, request: i64, prompt: i64) -> float:
        """A prompt token's share of the prefill, with nothing cached."""
        if prompt != self.last_prompt:
            self.last_prompt = prompt
            self.last_token_s = float(self.prefill_alone(request, 0, prompt)) / 1e12 / float(prompt)
        return self.last_token_s

    def is_memory_bound(self, request: i64, cached: i64, context: i64) -> bool:
        """Whether a prefill is one step, and a memory-bound one."""
        new = self._try_chunk(request, cached, context)
        return cached + new == context and self.trial.memory_bound

    def front_end(self, prompt: i64, handed_over: bool = False) -> i64:
        hand_over = ticks(self.hand_over_s) if handed_over else 0
        return ticks(self.front_end_s + self.front_end_token_s * float(prompt)) + hand_over

    def _with_prefill(self, batch: Batch) -> float:
        ranks = self.ranks
        if ranks == 1:
            return self.time.with_prefill(batch)
        dealt = _ceil_div(_ceil_div(batch.prefills, ranks) * batch.new, batch.prefills)
        busiest = max(batch.largest, dealt)
        own_s = self.rank_tokens[busiest + _ceil_div(batch.decodes, ranks)]
        return self.time.with_prefill(batch, float(busiest) / float(batch.new)) + own_s

    def _try_chunk(self, request: i64, cached: i64, context: i64) -> i64:
        new = min(context - cached, self.max_batch_tokens)
        self.trial.clear()
        self.trial.request = request
        self.trial.add_chunk(cached, new, context)
        self.price(self.trial)
        return new
