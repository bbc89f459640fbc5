"""Give each step the most prefill tokens that keep its decodes within the TPOT limit.

The stall-free batching of Sarathi-Serve (Agrawal et al., OSDI 2024), which sets one budget from a
profile. Here it follows the batch.
"""

from bisect import bisect_right

import kvreplay


class BudgetFromSlo(kvreplay.Scheduler):
    def token_budget(self, replica: kvreplay.ReplicaState) -> int:
        running = replica.running
        decodes = [each for each in running if not each.prefill_tokens]
        prefills = [each for each in (*running, *replica.waiting) if each.prefill_tokens]
        if not (decodes and prefills):
            return replica.max_batch_tokens
        context = sum(each.input_tokens + each.generated_tokens for each in decodes)
        done = max(0, prefills[0].input_tokens - prefills[0].prefill_tokens)

        def seconds(new: int) -> float:
            return replica.step_seconds(kvreplay.Step(((done, new),), len(decodes), context))

        sizes = range(128, replica.max_batch_tokens - len(decodes), 128)
        fitting = bisect_right(sizes, min(each.slo.tpot_s for each in decodes), key=seconds)
        return len(decodes) + sizes[max(0, fitting - 1)]


if __name__ == "__main__":
    for scheduler in (BudgetFromSlo, "vllm"):
        result = kvreplay.run(
            "traces/w600.jsonl", scheduler=scheduler, gpu="h200", gpus=2, layout="colocated"
        )
        gap_ms = result.latencies["colocated"]["longest_gap_ms"].quantile(0.9)
        print(f"{result.summary.settings['scheduler']}: longest gap p90 {gap_ms:,.0f} ms")
