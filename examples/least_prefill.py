"""A router: go where this request's first token would come soonest."""

import kvreplay


class LeastPrefill(kvreplay.Router):
    def route(self, request: kvreplay.Request, replicas: kvreplay.Replicas) -> int:
        return int((replicas.prefill_tokens - replicas.cached_tokens).argmin())


if __name__ == "__main__":
    for router in (LeastPrefill, "kv-aware"):
        result = kvreplay.run("traces/w600.jsonl", router=router, layout="colocated")
        layout = result.to_dict()["serving"][0]
        print(f"{layout['router']}: TTFT p90 {layout['ttft_ms']['p90']:.0f} ms")
