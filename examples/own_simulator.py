"""Caches driven from your own loop: four replicas behind a router that hashes the session."""

import json
import zlib

import kvreplay

caches = [kvreplay.PrefixCache("radix", capacity_blocks=600, block_size=512) for _ in range(4)]
hit_tokens = prompt_tokens = 0
with open("traces/w600.jsonl") as lines:
    for row in map(json.loads, lines):
        cache = caches[zlib.crc32(str(row["session_id"]).encode()) % len(caches)]
        hit_tokens += cache.access(row["hash_ids"], row["input_length"])
        prompt_tokens += row["input_length"]
print(f"hit rate {hit_tokens / prompt_tokens:.1%}")
