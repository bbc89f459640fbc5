"""A cost model: a straight line, such as you might fit to your own engine's step times."""

import kvreplay


class LinearCost(kvreplay.CostModel):
    def seconds(self, step: kvreplay.Step) -> float:
        new_tokens = sum(new for _cached, new in step.prefills)
        return 6e-3 + 90e-6 * (new_tokens + step.decodes) + 30e-9 * step.decode_context


if __name__ == "__main__":
    result = kvreplay.run("traces/w600.jsonl", cost=LinearCost, layout="colocated")
    print(f"TPOT p50 {result.summary.serving[0].tpot_ms.p50:.1f} ms")
