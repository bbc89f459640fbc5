"""Switch PD roles: move a replica to whichever pool is behind.

After the pools that Splitwise resizes (Patel et al., ISCA 2024).
"""

import kvreplay

LONG_QUEUE_TOKENS = 10_000  # for each prefill replica
FULL_BATCH = 40  # requests for each decode replica


class SwitchRoles(kvreplay.Router):
    tick_s = 5.0

    def on_event(self, event: kvreplay.Event, cluster: kvreplay.Cluster) -> None:
        prefill, decode = cluster.prefill, cluster.decode
        if event.kind != "tick" or decode is None:
            return
        if prefill.active.sum() + decode.active.sum() < len(cluster.roles):
            return  # the last one to move is still draining
        prefill_load = prefill.prefill_tokens[prefill.active].mean() / LONG_QUEUE_TOKENS
        decode_load = decode.requests[decode.active].mean() / FULL_BATCH
        if prefill_load > 1 > decode_load and decode.active.sum() > 1:
            cluster.set_role(decode.ids[decode.cheapest(decode.requests)], "prefill")
        elif decode_load > 1 > prefill_load and prefill.active.sum() > 1:
            cluster.set_role(prefill.ids[prefill.cheapest(prefill.requests)], "decode")


if __name__ == "__main__":
    # Five minutes of long prompts, and then five of long replies. 5p3d is the best fixed split.
    lengths = [(8000, 20)] * 2400 + [(200, 3000)] * 2400
    trace = [
        {"timestamp": 125 * n, "input_length": prompt, "output_length": reply}
        for n, (prompt, reply) in enumerate(lengths)
    ]
    for router in (SwitchRoles, "kv-aware"):
        layout = kvreplay.run(trace, router=router, layout="5p3d").summary.serving[0]
        print(f"{layout.router}: {layout.slo_attainment:.1%} meet the SLO")
