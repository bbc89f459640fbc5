"""A queue order: short prefills go first, but a long one cannot be passed for ever."""

import kvreplay


class EarliestDeadline(kvreplay.QueueOrder):
    def priority(self, request: kvreplay.Request, cached_tokens: int) -> float:
        return request.arrival_s + (request.input_tokens - cached_tokens) / 2000


if __name__ == "__main__":
    for queue in (EarliestDeadline, "fcfs"):
        result = kvreplay.run("traces/w600.jsonl", queue=queue, layout="1p7d", speedup=3)
        summary = result.to_dict()
        ttft_ms = summary["serving"][0]["ttft_ms"]["p50"]
        print(f"{summary['settings']['queue']}: TTFT p50 {ttft_ms:.0f} ms")
