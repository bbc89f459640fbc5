"""What attention costs for each query-key pair and each entry of KV."""

import math

import numpy as np

from kvreplay.arrays import Floats
from kvreplay.cost.catalogue.layers import AnyAttention, Attention, LatentAttention
from kvreplay.cost.collectives import kernel_name
from kvreplay.cost.dtypes import Dtype
from kvreplay.cost.kv import KvStream, Reach, kv_streams
from kvreplay.cost.profile import KernelName
from kvreplay.cost.sharding import Sharding
from kvreplay.cost.table import AttentionTerms
from kvreplay.cost.timing import (
    ACTIVATION_BYTES,
    PARTIAL_BYTES,
    KernelTimes,
    Size,
    decode_kernel,
    prefill_kernel,
)
from kvreplay.cost.work import Parts, Phase, PrefillAttention, bytes_only, seconds_only

# On these, vLLM 0.35.0 and SGLang 1.0.1 quantize the queries too, and multiply in FP8.
FP8_ATTENTION_FAMILIES = ("hopper", "blackwell")
# Blackwell's kernel for few heads of MLA runs 16 at a time, and each of those tiles reads all the
# KV. The SMs take this share of the time that HBM needs for it. Each sequence of the graph gets as
# many of them, so they wait for the longest.
_LATENT_TILE_HEADS, _LATENT_TILE_SHARE, _BLACKWELL_SMS = 16, 0.75, 148
_WIDE_TILE_HEADS = 64  # from here, one tile has them all. Sparse kernels have no narrower one.
_OWN_KERNELS: dict[str, tuple[KernelName, KernelName]] = {
    "sparse": ("sparse_prefill_attention", "sparse_decode_attention"),
    "compressed": ("compressed_prefill_attention", "compressed_decode_attention"),
    "indexer": ("indexer_prefill_attention", "indexer_decode_attention"),
}


def latent_tile_reads(family: str | None, heads: Size) -> Floats:
    """A decode's least time in the SMs, as a multiple of its time to read the latents."""
    is_tiled = (family == "blackwell") & (heads < _WIDE_TILE_HEADS)
    return np.where(is_tiled, np.ceil(heads / _LATENT_TILE_HEADS) * _LATENT_TILE_SHARE, 0.0)


class AttentionCosts:
    """The attention half of `Steps`."""

    causal = True

    def __init__(self, sharding: Sharding, timing: KernelTimes) -> None:
        self.sharding, self.timing = sharding, timing
        self.model = sharding.model
        self.streams = kv_streams(sharding.model, sharding.kv)
        self.attention = [self._prefill(stream) for stream in self.streams]

    def prefill_overhead(self, rows: Floats) -> Parts:
        """What does not grow with the pairs: the calls, and passes over each token's heads."""
        stream = next(each for each in self.streams if each.kind != "indexer")
        ranks = self.sharding.attention_tp
        kernel = self.timing.kernel(self._kernel(stream, decoding=False))
        values = sum(n * _head_values(kind, ranks) for kind, n in self.model.attention.items())
        token_s = kernel.activation_passes * self.timing.memory_s(values * ACTIVATION_BYTES)
        calls_s = sum(each.layers * self._latency_s(each, decoding=False) for each in self.streams)
        return [(stream.name, seconds_only(rows * token_s + calls_s))]

    def decode_attention(self, decodes: Floats, each: int) -> list[Phase]:
        return [self._decode(stream, decodes, each) for stream in self.streams]

    def longest_s(self, decodes: Floats, each: int) -> Floats:
        waits = (self._wait_s(stream, decodes, each) for stream in self.streams)
        return sum(waits, np.zeros_like(decodes)) / self.sharding.cp

    def decode_extras(self, decodes: Floats, each: int) -> Parts:
        sharding, tokens, parts = self.sharding, decodes * each, []
        for stream in self.streams:
            latency_s = self._latency_s(stream, decoding=True)
            written = self._rank_written_bytes(stream)
            write_s = self._read_s(stream, each * written / sharding.cp)
            moved = tokens * (written * sharding.attention_tp)
            parts += [
                (stream.name, seconds_only(np.full_like(tokens, stream.layers * latency_s))),
                ("KV write", bytes_only(moved, sharding.busiest(decodes) * write_s)),
            ]
        if sharding.cp > 1:
            parts.append(("context merge", seconds_only(self._merge_s(tokens))))
        return parts

    def _dtype(self, stream: KvStream, decoding: bool) -> Dtype:
        """The number type that attention multiplies in. Expanded latents have 16 bits."""
        is_supported = stream.kind == "indexer" or self.timing.gpu.family in FP8_ATTENTION_FAMILIES
        is_expanded = stream.expand_flops > 0 and not decoding
        is_fp8 = stream.is_fp8 and is_supported and not is_expanded
        return self.timing.gpu.compute_dtype("fp8") if is_fp8 else "bf16"

    def _kernel(self, stream: KvStream, decoding: bool) -> KernelName:
        dtype = self._dtype(stream, decoding)
        if stream.kind in _OWN_KERNELS:
            return _OWN_KERNELS[stream.kind][decoding]
        if not decoding:
            return prefill_kernel(dtype)
        is_latent = stream.kind != "heads"
        return decode_kernel(is_latent, dtype if is_latent else self.sharding.kv_dtype)

    def _flop_s(self, stream: KvStream, decoding: bool) -> float:
        """The time of one FLOP on the busiest rank. An indexer runs whole on every rank."""
        ranks: float = 1 if stream.kind == "indexer" else self.sharding.attention_tp
        if stream.kind in ("sparse", "compressed") and self.timing.profile:
            ranks = min(ranks, stream.heads / _WIDE_TILE_HEADS)
        name, dtype = self._kernel(stream, decoding), self._dtype(stream, decoding)
        return self.timing.attention_s(name, 1 / ranks, dtype)

    def _latency_s(self, stream: KvStream, decoding: bool) -> float:
        return self.timing.kernel(self._kernel(stream, decoding)).latency_s

    def _tiles_s(self, stream: KvStream, each: int) -> float:
        """The SMs' time for an entry of KV."""
        if stream.kind != "latent" or stream.reach != Reach() or self.timing.profile is None:
            return 0.0
        heads = each * stream.heads / self.sharding.attention_tp
        reads = float(latent_tile_reads(self.timing.gpu.family, heads))
        return reads * self._read_s(stream, self._rank_entry_bytes(stream))

    def _wait_s(self, stream: KvStream, decodes: Floats, each: int) -> Floats:
        """The wait for the longest context, for each of its tokens. A tile has at least one SM."""
        tiles = math.ceil(each * stream.heads / self.sharding.attention_tp / _LATENT_TILE_HEADS)
        sequences = self.timing.padded(self.sharding.busiest(decodes))
        return np.minimum(sequences, _BLACKWELL_SMS / tiles) * self._tiles_s(stream, each)

    def _read_s(self, stream: KvStream, rank_bytes: float) -> float:
        kernel = self.timing.kernel(self._kernel(stream, decoding=True))
        return self.timing.memory_s(rank_bytes) / kernel.bandwidth

    def _rank_entry_bytes(self, stream: KvStream) -> float:
        return stream.layers * stream.entry_bytes / self.sharding.kv_ranks(stream.kv_heads)

    def _rank_written_bytes(self, stream: KvStream) -> float:
        """The KV bytes that one rank writes for a new token."""
        is_written = stream.kept != "elsewhere"
        return self._rank_entry_bytes(stream) / stream.reach.ratio if is_written else 0.0

    def _merge_s(self, tokens: Floats) -> Floats:
        """A rank merges its own splits of the KV, then the ranks merge what each has found."""
        sharding, seconds = self.sharding, np.zeros_like(tokens)
        links = self.timing.links(kernel_name(reduces=False, ranks=sharding.cp))
        for kind, layers in self.model.attention.items():
            partial_bytes = kind.heads / sharding.tp * (_merged_values(kind) + 1) * PARTIAL_BYTES
            send_s = tokens * links.ring_s((sharding.cp - 1) * partial_bytes, sharding.stage_gpus)
            seconds += layers * (send_s + links.latency_s)
        return seconds

    def _prefill(self, stream: KvStream) -> PrefillAttention:
        sharding, cp = self.sharding, self.sharding.cp
        flop_s, ranks = self._flop_s(stream, decoding=False) / cp, sharding.attention_tp
        read, written = self._rank_entry_bytes(stream), self._rank_written_bytes(stream)
        # Around a ring every rank sees all the KV; sending overlaps with attending.
        links = self.timing.links(kernel_name(reduces=False, ranks=cp))
        ring_s = links.ring_s(read * (cp - 1) / cp, sharding.stage_gpus)
        pair, expand = (stream.layers * n for n in (stream.prefill_pair_flops, stream.expand_flops))
        weight = self.timing.bf16_share(self._dtype(stream, decoding=False))
        return PrefillAttention(
            name=stream.name,
            reach=stream.reach,
            flops=AttentionTerms(pair, 0.0, 0.0, expand),
            bytes=AttentionTerms(0.0, read * ranks * cp, written * ranks),
            seconds=AttentionTerms(
                pair=pair * flop_s,
                read=max(self._read_s(stream, read), ring_s),
                new=self._read_s(stream, written) / cp,
                expand=expand * flop_s * cp,  # each rank expands what passes it
            ),
            bf16_flops=AttentionTerms(pair * weight, 0.0, 0.0, expand * weight),
        )

    def _decode(self, stream: KvStream, decodes: Floats, each: int) -> Phase:
        sharding, read = self.sharding, self._rank_entry_bytes(stream)
        flops = each * stream.layers * stream.decode_pair_flops
        compute_s, memory_s = flops * self._flop_s(stream, True), self._read_s(stream, read)
        roof_s = max(compute_s, memory_s)
        if profile := self.timing.profile:
            roof_s = math.hypot(compute_s, memory_s)
            if stream.kind == "heads":
                # A row takes two FLOPs for each two bytes; FP8 has twice the values and the peak.
                roof_s = max(roof_s, self.timing.compute_s(profile.attention_tile_rows * read))
        busiest = sharding.busiest(decodes)
        waited_s = self._wait_s(stream, decodes, each) / self.timing.padded(busiest)
        entry_s = np.maximum(0, max(roof_s, self._tiles_s(stream, each)) - waited_s)
        return Phase(
            np.full_like(decodes, flops),
            np.full_like(decodes, read * sharding.attention_tp),
            busiest / decodes * (entry_s / sharding.cp),
            np.full_like(decodes, flops * self.timing.bf16_share(self._dtype(stream, True))),
        )


def _head_values(attention: AnyAttention, ranks: int) -> float:
    """One rank's part of a token's queries, keys, values and outputs, in a prefill."""
    if isinstance(attention, LatentAttention):
        return 2 * attention.heads / ranks * (attention.head_dim + attention.value_dim)
    kv_heads = attention.kv_heads if isinstance(attention, Attention) else 1
    heads = (attention.heads + max(kv_heads, ranks)) / ranks
    return heads * (attention.head_dim + _merged_values(attention))


def _merged_values(attention: AnyAttention) -> int:
    """The width of one head's output in a decode."""
    if isinstance(attention, LatentAttention):
        return attention.kv_rank
    return attention.value_dim if isinstance(attention, Attention) else attention.head_dim
