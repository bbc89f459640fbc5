"""Early rejection: shed a request that would miss its TTFT limit, before it wastes a prefill.

After Mooncake (Qin et al., FAST 2025).
"""

import kvreplay

PREFILL_TOKENS_PER_S = 9000  # of one replica


class EarlyRejection(kvreplay.Router):
    def route(self, request: kvreplay.Request, replicas: kvreplay.Replicas) -> kvreplay.Route:
        tokens = replicas.prefill_tokens + request.input_tokens - replicas.cached_tokens
        best = replicas.cheapest(tokens + replicas.blocks)
        is_late = tokens[best] / PREFILL_TOKENS_PER_S > request.slo.ttft_s
        return kvreplay.REJECT if is_late else best


if __name__ == "__main__":
    for router in (EarlyRejection, "kv-aware"):
        result = kvreplay.run("traces/w600.jsonl", router=router, layout="2p2d", gpus=4, speedup=4)
        layout = result.summary.serving[0]
        print(f"{layout.router}: {layout.slo_attainment:.1%} meet the SLO, {layout.shed} shed")
