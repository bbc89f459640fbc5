"""A router: go where this request's first token would come soonest.

Idle replicas tie on that, and `argmin` would give the first of them every decode. So each running
request counts as a few tokens, and `cheapest` draws among the ties that are left.
"""

import kvreplay

TOKENS_A_REQUEST = 500


class LeastPrefill(kvreplay.Router):
    def route(self, request: kvreplay.Request, replicas: kvreplay.Replicas) -> int:
        ahead = replicas.prefill_tokens - replicas.cached_tokens
        return replicas.cheapest(ahead + TOKENS_A_REQUEST * replicas.requests)


if __name__ == "__main__":
    for router in (LeastPrefill, "least-loaded"):
        result = kvreplay.run("traces/w600.jsonl", router=router, layout="colocated", speedup=3)
        layout = result.summary.serving[0]
        print(f"{layout.router}: TTFT p90 {layout.ttft_ms.p90:,.0f} ms")
