"""Traces of a few conversations, heavy enough that Llama-3.1-8B needs several H100s."""

import json
import random

BLOCK = 512
LLAMA = {"model": "llama-3.1-8b", "gpu": "h100", "cost": "roofline", "max_seqs": 64}


def chat_rows(seed, requests=40, per_s=24.0, turn_tokens=(300, 6000), output_tokens=(0, 40)):
    """Mooncake rows. Each prompt extends the system prompt or an earlier prompt."""
    generator = random.Random(seed)
    rows, now_s, next_id = [], 0.0, 1
    for _ in range(requests):
        now_s += generator.expovariate(per_s)
        ids = [0]
        if rows and generator.random() < 0.5:
            earlier = generator.choice(rows)
            ids = earlier["hash_ids"][: earlier["input_length"] // BLOCK]
        length = len(ids) * BLOCK + generator.randint(*turn_tokens)
        fresh = -(-length // BLOCK) - len(ids)
        rows.append(
            {
                "timestamp": round(now_s * 1000),
                "timestamp_in_ms": True,  # some are over within a second
                "input_length": length,
                "output_length": generator.randint(*output_tokens),
                "hash_ids": [*ids, *range(next_id, next_id + fresh)],
            }
        )
        next_id += fresh
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def chat_file(folder, seed=0, **shape):
    return write_rows(folder / f"chat{seed}.jsonl", chat_rows(seed, **shape))
