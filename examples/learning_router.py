"""A router outside kvreplay, which learns from the TTFTs that it sees how to predict the next.

After the latency predictor of llm-d, with recursive least squares in place of its boosted trees.
"""

import json

import numpy as np

import kvreplay


def serve(learns: bool) -> kvreplay.Result:
    simulation = kvreplay.Simulation(gpus=4, block_size=512, router="least-loaded")
    weights, spread = np.array([0.0, 0.0, 0.0, 0.1]), 100 * np.eye(4)
    sent: list[set[int]] = [set() for _ in range(4)]  # its own record of each replica's blocks
    features: dict[int, np.ndarray] = {}
    with open("traces/w600.jsonl") as lines:
        rows = sorted(map(json.loads, lines), key=lambda row: row["timestamp"])
    for row in rows:
        for event in simulation.advance_to(row["timestamp"] - rows[0]["timestamp"]):
            if event.request and event.kind == "first_token":
                seen = features.pop(event.request.request)
                gain = spread @ seen / (1 + seen @ spread @ seen)
                weights += gain * (event.now_s - event.request.arrival_s - weights @ seen)
                spread -= np.outer(gain, seen @ spread)
        pool, ids = simulation.cluster.prefill, row["hash_ids"]
        new = [len(set(ids) - each) / 20 for each in sent]
        options = np.column_stack([np.ones(4), new, pool.prefill_tokens / 1e4, pool.requests / 10])
        best = pool.cheapest(options @ weights)
        lengths = row["input_length"], row["output_length"]
        features[simulation.submit(*lengths, ids, best if learns else None)] = options[best]
        sent[best].update(ids)
    return simulation.finish()


if __name__ == "__main__":
    for name, learns in (("learnt", True), ("least-loaded", False)):
        print(f"{name}: TTFT p90 {serve(learns).summary.serving[0].ttft_ms.p90:,.0f} ms")
