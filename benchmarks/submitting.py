"""Feeds a Mooncake trace to a `Simulation` a request at a time, as `run` would replay it."""

import sys

import msgspec

import kvreplay

simulation = kvreplay.Simulation(model="llama-3.1-8b", gpu="h100", max_seqs=256, block_size=512)
with open(sys.argv[1], "rb") as lines:
    for row in map(msgspec.json.decode, lines):
        simulation.advance_to(row["timestamp"] / 1000)
        simulation.submit(row["input_length"], row["output_length"], row["hash_ids"])
print(simulation.finish().summary.verdict.sentence)
