"""A queue at the router: hold requests while their replica is busy, and send the shortest first.

After the router queue of NVIDIA Dynamo. A request in a replica's own queue can no longer go to
another that comes free first.
"""

import kvreplay

MOST_QUEUED_TOKENS = 2048


class RouterQueue(kvreplay.Router):
    def route(self, request: kvreplay.Request, replicas: kvreplay.Replicas) -> kvreplay.Route:
        best = replicas.cheapest(replicas.prefill_tokens - replicas.cached_tokens + replicas.blocks)
        return kvreplay.HOLD if replicas.prefill_tokens[best] > MOST_QUEUED_TOKENS else best

    def on_event(self, event: kvreplay.Event, cluster: kvreplay.Cluster) -> None:
        for request in sorted(cluster.held, key=lambda each: each.input_tokens):
            answer = self.route(request, cluster.prefill.about(request))
            if answer is kvreplay.HOLD:
                return
            cluster.dispatch(request, answer)


if __name__ == "__main__":
    for router in (RouterQueue, "kv-aware"):
        result = kvreplay.run("traces/w600.jsonl", router=router, layout="2p2d", gpus=4, speedup=3)
        layout = result.summary.serving[0]
        print(f"{layout.router}: {layout.slo_attainment:.1%} meet the SLO")
