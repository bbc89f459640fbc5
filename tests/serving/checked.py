"""Runs the simulator an event at a time, and recounts every block pool after each."""

from kvreplay.serving.simulate import build_cluster


def simulate_checked(workload, spec, watch):
    cluster = build_cluster(workload, spec, watch)
    handed_over = set()
    while cluster.events.size:
        before = [each for rank in cluster.ranks for each in rank.scheduler.running]
        cluster.next_event()
        handed_over = {each for each in (*handed_over, *before) if each.remote}
        for rank in cluster.ranks:
            check(cluster, rank, handed_over)
    assert not handed_over
    assert not cluster.receiving
    assert not any(rank.scheduler.running for rank in cluster.ranks)
    return cluster.recorder.outcome()


def check(cluster, rank, handed_over):
    arriving = [each for each in cluster.receiving.values() if each.rank == rank.index]
    here = [*rank.scheduler.running, *arriving]
    remote = [each.remote for each in handed_over if each.prefill_rank == rank.index]
    holders = [*here, *remote]
    tips = [each.tip for each in holders if each.tip]
    blocks = sum(each.num_slots for each in holders) // rank.kv_cache.block_size
    blocks += sum(each.num_copied_blocks for each in here)
    state_blocks = sum(each.num_state_blocks for each in holders)
    rank.block_pool.check_integrity(tips, blocks - sum(tip.end for tip in tips), state_blocks)
