"""What a trace holds: lengths, arrivals, conversations and reuse, and what looks wrong."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvreplay.arrays import Ints
from kvreplay.cache.replay import ceiling_blocks
from kvreplay.trace.model import NONE, Trace
from kvreplay.trace.tree.blocks import chain_ends
from kvreplay.trace.tree.replies import prompts_with_replies
from kvreplay.trace.tree.sharing import names_conversations
from kvreplay.trace.tree.walks import crossings, last_uses
from kvreplay.version import VERSION
from kvreplay.words.formatting import format_seconds

SCHEMA_VERSION = 1
REUSE_WINDOWS_S = (10, 60, 300, 3600)
HOTTEST = 5
PEAK_WINDOW_S = 10
_PERCENTILES = {"min": 0.0, "p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}

Inspection = dict[str, Any]


def inspect_trace(trace: Trace) -> Inspection:
    """Plain data, as `kvreplay inspect --json` prints it. Unknown is None."""
    hit_blocks = ceiling_blocks(prompts_with_replies(trace))
    size = trace.block_size
    summary: Inspection = {
        "schema_version": SCHEMA_VERSION,
        "version": VERSION,
        "trace": {
            "format": trace.format,
            "requests": len(trace),
            "skipped": trace.skipped,
            "block_size": size,
            "duration_s": trace.duration_s,
            "input_tokens": int(trace.input_tokens.sum()),
            "output_tokens": int(trace.output_tokens.sum()),
        },
        "notes": list(trace.explanations),
        "warnings": list(trace.warnings),
        "lengths": {
            "input_tokens": _spread(trace.input_tokens),
            "uncached_tokens": _spread(trace.input_tokens - hit_blocks * size) if size else None,
            "output_tokens": _spread(trace.output_tokens),
        },
        "arrivals": _arrivals(trace),
        "conversations": _conversations(trace) if names_conversations(trace) else None,
        "observed": _observed(trace),
        "ceiling": dict.fromkeys(("hit_blocks", "hit_tokens", "hit_rate")),
        "reuse": None,
        "hottest_prefixes": [],
        "suspicious": list(_suspicions(trace, hit_blocks)),
    }
    if size is not None:
        summary["ceiling"] = {
            "hit_blocks": int(hit_blocks.sum()),
            "hit_tokens": int(hit_blocks.sum()) * size,
            "hit_rate": float(hit_blocks.sum() * size / trace.input_tokens.sum()),
        }
        crossed = crossings(*trace.tree, trace.chain, trace.cacheable_blocks(False))
        summary["reuse"] = _reuse(trace, hit_blocks, crossed)
        summary["hottest_prefixes"] = list(_hottest_prefixes(trace, size, crossed))
    return summary


def _spread(values: NDArray[Any], weights: Ints | None = None) -> Inspection | None:
    if not len(values):
        return None
    points = np.quantile(
        values, list(_PERCENTILES.values()), method="inverted_cdf", weights=weights
    )
    mean = float(np.average(values, weights=weights))
    return {"mean": mean, **dict(zip(_PERCENTILES, points.tolist(), strict=True))}


def _arrivals(trace: Trace) -> Inspection:
    gaps_s = np.diff(trace.arrival_ns) / 1e9
    window_ends = np.searchsorted(trace.arrival_ns, trace.arrival_ns + PEAK_WINDOW_S * 10**9)
    peak = int((window_ends - np.arange(len(trace))).max())
    return {
        "rate_rps": len(trace) / trace.duration_s if trace.duration_s else None,
        "peak_rps": peak / PEAK_WINDOW_S if trace.duration_s >= PEAK_WINDOW_S else None,
        "gap_s": _spread(gaps_s),
        "gap_cv": float(gaps_s.std() / gaps_s.mean()) if trace.duration_s else None,
        "tied": int((gaps_s == 0).sum()),
    }


def _conversations(trace: Trace) -> Inspection:
    turns = np.bincount(trace.conversation)
    first, last = np.full(len(turns), trace.arrival_ns[-1]), np.zeros(len(turns), dtype=np.int64)
    np.minimum.at(first, trace.conversation, trace.arrival_ns)
    np.maximum.at(last, trace.conversation, trace.arrival_ns)
    later = trace.previous_turn != NONE
    between_ns = trace.arrival_ns[later] - trace.arrival_ns[trace.previous_turn[later]]
    return {
        "count": len(turns),
        "turns": _spread(turns),
        "span_s": _spread((last - first) / 1e9),
        "between_turns_s": _spread(between_ns / 1e9),
        "think_s": _spread(trace.think_ns[trace.think_ns != NONE] / 1e9),
    }


def _observed(trace: Trace) -> Inspection | None:
    """Each figure is over the requests that have it."""
    found: Inspection = {}
    for key, column, per_unit in (
        ("ttft_s", trace.observed_ttft_ns, 1e9),
        ("e2e_s", trace.observed_e2e_ns, 1e9),
        ("cached_tokens", trace.observed_cached_tokens, 1),
    ):
        known = np.empty(0) if column is None else column[column != NONE] / per_unit
        spread = _spread(known)
        found[key] = spread and {"requests": len(known), **spread}
    found["hit_rate"] = found["replicas"] = None
    if (cached := trace.observed_cached_tokens) is not None:
        has_it = cached != NONE
        found["hit_rate"] = float(cached[has_it].sum() / trace.input_tokens[has_it].sum())
    if (replica := trace.observed_replica) is not None:
        requests = np.bincount(replica[replica != NONE]).tolist()
        found["replicas"] = dict(zip(trace.replica_names, requests, strict=True))
    return found if any(found.values()) else None


def _reuse(trace: Trace, hit_blocks: Ints, crossed: tuple[Ints, Ints, Ints]) -> Inspection:
    """Over the ceiling's hits: how long each block had waited since it was last used."""
    later, earlier, low, high = last_uses(trace.tree.start, *crossed)
    blocks = np.minimum(high, hit_blocks[later]) - low
    later, earlier, blocks = later[blocks > 0], earlier[blocks > 0], blocks[blocks > 0]
    waits_s = (trace.arrival_ns[later] - trace.arrival_ns[earlier]) / 1e9
    return {
        "distinct_blocks": int((chain_ends(trace) - trace.tree.start).sum()),
        "block_references": int(trace.id_count.sum()),
        "wait_s": _spread(waits_s, blocks),
        "within": [
            {"seconds": seconds, "share": float(blocks[waits_s <= seconds].sum() / blocks.sum())}
            for seconds in (REUSE_WINDOWS_S if len(blocks) else ())
        ],
    }


def _hottest_prefixes(
    trace: Trace, block_size: int, crossed: tuple[Ints, Ints, Ints]
) -> Iterator[Inspection]:
    """The stretches of blocks, each with one set of users, whose reuse saves most tokens."""
    order = np.lexsort((crossed[2], crossed[1]))
    request, chain, stop = (column[order] for column in crossed)
    start = np.where(np.diff(chain, prepend=NONE) != 0, trace.tree.start[chain], np.roll(stop, 1))
    chain_end = np.searchsorted(chain, chain, side="right")
    reused_blocks = (chain_end - np.arange(len(chain)) - 1) * (stop - start)
    for at in np.argsort(-reused_blocks, kind="stable")[:HOTTEST]:
        if reused_blocks[at]:
            users = request[at : chain_end[at]]
            conversations = len(np.unique(trace.conversation[users]))
            yield {
                "from_token": int(start[at]) * block_size,
                "to_token": int(stop[at]) * block_size,
                "first_request": int(users.min()),
                "requests": len(users),
                "conversations": conversations if names_conversations(trace) else None,
                "reused_tokens": int(reused_blocks[at]) * block_size,
            }


def _suspicions(trace: Trace, hit_blocks: Ints) -> Iterator[str]:
    count, outputs = len(trace), trace.output_tokens
    if silent := int((outputs == 0).sum()):
        yield f"{silent:,} of {count:,} requests have no output: failed, cancelled or prefill only"
    longest = int(outputs.max())
    if (capped := int((outputs == longest).sum())) >= max(10, count // 20) and longest:
        yield f"{capped:,} outputs are exactly {longest:,} tokens, the longest: a cap, perhaps"
    if huge := int((trace.input_tokens > 2_000_000).sum()):
        yield f"{huge:,} prompts pass 2 million tokens: are the lengths bytes or characters?"
    columns = (trace.arrival_ns, trace.chain, trace.input_tokens, outputs)
    order = np.lexsort(columns)
    twins = int(np.all([np.diff(column[order]) == 0 for column in columns], axis=0).sum())
    if twins > count // 1000:
        yield f"{twins:,} of {count:,} requests repeat another's time and prompt: logged twice?"
    gap_ns = int(np.diff(trace.arrival_ns).max(initial=0))
    if count >= 20 and 4 * gap_ns > trace.arrival_ns[-1]:
        gap, span = format_seconds(gap_ns / 1e9), format_seconds(trace.duration_s)
        yield (
            f"nothing arrives for {gap} of {span}, so mean rates understate the load; "
            "`kvreplay convert --start --end` cuts a window"
        )
    if trace.block_size is None:
        return
    if count >= 20 and not hit_blocks.any():
        yield "no block is ever reused: are ids salted, or do prompts begin with the time?"
    later = np.flatnonzero(trace.previous_turn != NONE)
    history = trace.cacheable_blocks(False)[trace.previous_turn[later]]
    if 5 * (fresh := int((2 * hit_blocks[later] < history).sum())) > len(later):
        yield (
            f"{fresh:,} of {len(later):,} later turns reuse under half of the turn before: "
            "the history is rewritten, or the rows hold only new tokens (--prompts new)"
        )
