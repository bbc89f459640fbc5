"""From the trace's blocks to the engine's, which are larger where a model has recurrent layers."""

from kvreplay.cache.hit_rule import in_blocks_of
from kvreplay.cache.policies.table import ENDLESS_BLOCKS
from kvreplay.serving.spec import ClusterSpec, ReplicaSpec, Workload


def engine_block_size(spec: ClusterSpec, trace_block_size: int) -> int:
    """Both pools of a PD layout must use the same, so they take the larger."""
    return max(pool.hybrid.block_size if pool.hybrid else trace_block_size for pool in spec.pools)


def spec_in_engine_blocks(spec: ClusterSpec, trace_block_size: int) -> ClusterSpec:
    size = engine_block_size(spec, trace_block_size)

    def blocks(count: int) -> int:
        return min(count * trace_block_size // size, ENDLESS_BLOCKS)

    def converted(pool: ReplicaSpec) -> ReplicaSpec:
        tiers = (
            tier._replace(
                capacity_blocks=blocks(tier.capacity_blocks),
                block_s=tier.block_s * (size / trace_block_size),
            )
            for tier in pool.tiers
        )
        return pool._replace(
            capacity_blocks=blocks(pool.capacity_blocks),
            idle_limit_blocks=blocks(pool.idle_limit_blocks),
            tiers=tuple(tiers),
            block_bytes=pool.block_bytes * size / trace_block_size,
            hybrid=pool.hybrid and pool.hybrid._replace(block_size=size),
        )

    return spec._replace(pools=tuple(map(converted, spec.pools)))


def workload_in_engine_blocks(workload: Workload, spec: ClusterSpec) -> Workload:
    size, prompts = engine_block_size(spec, workload.block_size), workload.prompts
    if spec.pools[0].hybrid:
        lengths = workload.input_tokens, workload.output_tokens
        prompts = in_blocks_of(size, prompts, workload.block_size, *lengths)
    if workload.absences:
        prompts = workload.absences.applied(prompts, size, spec.room_blocks, spec.ttl_s)
    return workload._replace(prompts=prompts, block_size=size)
