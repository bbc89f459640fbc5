"""Prefix hashing with two choices: a prefix has two homes, and takes the one with less to do.

After Mitzenmacher's power of two choices (2001).
"""

import kvreplay

DEPTH = 12  # blocks: past the system prompts, so that a popular one does not crowd two replicas


class TwoChoices(kvreplay.Router):
    def route(self, request: kvreplay.Request, replicas: kvreplay.Replicas) -> int:
        head = request.block_ids[:DEPTH]
        key, count = head[-1] if head else request.request, len(replicas)
        first = key % count
        second = (first + 1 + key // count % max(1, count - 1)) % count
        ahead = replicas.prefill_tokens - replicas.cached_tokens
        return min(first, second, key=lambda place: (ahead[place], replicas.requests[place]))


if __name__ == "__main__":
    for router in (TwoChoices, "least-loaded"):
        result = kvreplay.run("traces/w600.jsonl", router=router, layout="colocated", speedup=3)
        layout = result.summary.serving[0]
        print(f"{layout.router}: hit rate {layout.hit_rate:.1%}")
