"""Phrases about a run or a plan that the terminal and the pages share."""

from collections.abc import Mapping
from typing import Any

from kvreplay.config.slo import Slo
from kvreplay.evaluate.summary import PoolFigures, Roofline, Summary
from kvreplay.experiment.options import PoolOptions
from kvreplay.search.curve.summary import CurveSummary
from kvreplay.search.plan.summary import PlanSummary, SearchCounts
from kvreplay.words.formatting import amount, counted, duration, replica_words, share, size

NO_REUSE = "No prefix is reused, so no cache helps."


def search_counts(search: SearchCounts) -> str:
    if search.method == "guided" and not search.pruned:
        sampled = f", {search.sampled:,} on a part of the trace" if search.sampled else ""
        return (
            f"guided, among {counted(search.deployments, 'deployment')} ({search.simulated:,} "
            f"simulated to the end, {search.stopped_early:,} stopped early{sampled}). A cheaper "
            "one may exist; --exhaustive proves the answer"
        )
    return (
        f"{search.method}, among {counted(search.deployments, 'deployment')} "
        f"({search.simulated:,} simulated to the end, {search.stopped_early:,} stopped early, "
        f"{search.pruned:,} ruled out by a bound, {search.dearer:,} skipped as they cost more "
        "than the best of their kind)"
    )


def seeds_sentence(plan: PlanSummary) -> str:
    if plan.seeds is None:
        return ""
    shares, target = plan.seeds.slo_attainment, plan.settings["attainment"]
    first, last = plan.seeds.first_seed, plan.seeds.first_seed + len(shares) - 1
    how = ", the later ones with --resample," if plan.seeds.resampled else ""
    return (
        f"On seeds {first} to {last}{how} it attains from {share(min(shares), target)} to "
        f"{share(max(shares), target)}, and {sum(plan.seeds.meets_slo)} of {len(shares)} meet the "
        "target."
    )


def lifetime_sentence(summary: CurveSummary) -> str:
    """The longest against the shortest."""
    short, long = summary.ttls[0], summary.ttls[-1]
    holds = f"hits {share(long.hit_rate)} and holds {amount(long.gb_hours)} GB-hours"
    if long is not short:
        holds += (
            f"; {duration(short.ttl_s)} hits {share(short.hit_rate)} and holds "
            f"{amount(short.gb_hours)}"
        )
    return f"With endless room, a time to live of {duration(long.ttl_s)} {holds}."


def slo_of(settings: Mapping[str, Any]) -> Slo:
    return Slo.parse(settings["slo_ttft"], settings["slo_tpot"])


def has_own_pools(options: Mapping[str, Any]) -> bool:
    """Whether these options give a PD pool anything of its own."""
    return any(options.get(name) is not None for name in PoolOptions.__struct_fields__)


def describe_replicas(summary: Summary) -> dict[str, str]:
    """By a title for each role. Empty where the cluster's options describe every replica."""
    pools = {pool.role: pool for layout in summary.serving for pool in layout.pools}
    if "decode" not in pools or not has_own_pools(summary.settings):
        return {}
    lines = {}
    for role, pool in sorted(pools.items(), key=lambda item: item[0] != "colocated"):
        line = pool.describe(summary.settings["gpu"])
        if pool.max_batch_tokens and pool.max_seqs:
            line += f"; steps of {pool.max_batch_tokens:,} tokens and {pool.max_seqs:,} sequences"
        lines[f"{role.capitalize()} replica"] = f"{line}; {describe_stores(pool)}"
    return lines


def roofline_subject(summary: Summary) -> str:
    """Which replicas the figures for one cache and for requests run alone are of, if in doubt."""
    if summary.roofline.pools:
        return "The cache and the prefills are a prefill replica's, and the decodes a decode one's."
    if describe_replicas(summary):
        replica = replica_words(summary.settings["gpu"], summary.settings["tp"])
        return f"The cache and both phases are those of one replica on {replica}."
    if summary.settings["attention_dp"] and summary.settings["tp"] > 1:
        return "That cache is all the ranks' room together. In an engine each rank has its own."
    return ""


def describe_ridge(roofline: Roofline) -> str:
    prefill = f"{roofline.ridge:,.0f}"
    decode = f"{roofline.pools[-1].ridge:,.0f}" if roofline.pools else prefill
    attention = f"{roofline.attention_ridge or roofline.ridge:,.0f}"
    words = f"{prefill} FLOPs a byte"
    if attention != prefill:
        words += f" ({attention} in attention)"
    return words if prefill == decode else f"{words} for prefill and {decode} for decode"


def no_hits_sentence(summary: CurveSummary) -> str:
    if summary.replayed:
        return "No request reaches one of the engine's checkpoints, so no cache helps."
    return NO_REUSE


def describe_stores(pool: PoolFigures) -> str:
    """One replica's room for prefixes."""
    parts = []
    for store in pool.stores:
        name = "HBM" if store.name == "hbm" else store.name
        parts.append(f"{size(store.capacity_bytes)} in {name}{' (shared)' if store.shared else ''}")
    ranks = f", split among its {pool.tp} ranks" if pool.attention_dp and pool.tp > 1 else ""
    return " and ".join(parts) + ranks
