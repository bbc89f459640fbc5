"""Runs the simulator an event at a time, and recounts every block pool after each."""

from kvreplay.serving.simulate import build_cluster


def simulate_checked(workload, spec, watch):
    cluster = build_cluster(workload, spec, watch)
    handed_over = set()
    while cluster.events.size:
        before = [each for replica in cluster.replicas for each in replica.scheduler.running]
        cluster.next_event()
        handed_over = {each for each in (*handed_over, *before) if each.remote}
        for replica in cluster.replicas:
            check(cluster, replica, handed_over)
    assert not handed_over
    assert not cluster.receiving
    assert not any(replica.scheduler.running for replica in cluster.replicas)
    return cluster.recorder.outcome()


def check(cluster, replica, handed_over):
    arriving = [each for each in cluster.receiving.values() if each.replica == replica.index]
    here = [*replica.scheduler.running, *arriving]
    remote = [each.remote for each in handed_over if each.prefill_replica == replica.index]
    holders = [*here, *remote]
    tips = [each.tip for each in holders if each.tip]
    blocks = sum(each.num_slots for each in holders) // replica.kv_cache.block_size
    blocks += sum(each.num_copied_blocks for each in here)
    state_blocks = sum(each.num_state_blocks for each in holders)
    replica.block_pool.check_integrity(tips, blocks - sum(tip.end for tip in tips), state_blocks)
