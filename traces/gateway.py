"""Writes two made-up weeks of a gateway's log, beside this file. The same bytes each time."""

import gzip
import math
import random
from datetime import UTC, datetime, timedelta
from pathlib import Path

# A model's name at the gateway: its conversations in each week, their most turns, and the usual
# tokens of a first prompt, of what a turn adds, and of a reply.
MODELS = {
    "Qwen/Qwen3-32B": ((260, 400), 14, 7000, 900, 260),
    "meta-llama/Llama-3.1-8B-Instruct": ((900, 860), 4, 1800, 150, 240),
    "summarise": ((500, 520), 1, 9000, 0, 300),
}
MONDAY = datetime(2026, 11, 2, tzinfo=UTC)


def rows_of(week: int):
    draw = random.Random(week)

    def about(usual: float) -> int:
        return round(usual * math.exp(draw.gauss(0, 0.45)))

    for number, (model, (counts, turns, first, added, reply)) in enumerate(MODELS.items()):
        for conversation in range(counts[week]):
            (day,) = draw.choices(range(7), weights=(5, 5, 5, 5, 4, 1, 1))
            hour = draw.gauss(13, 2.5) if draw.random() < 0.9 else draw.uniform(0, 23)
            time, prompt = (
                MONDAY + timedelta(7 * week + day, hours=min(max(hour, 0), 23)),
                about(first),
            )
            for _ in range(draw.randint(1, turns)):
                output, prompt = about(reply), min(prompt, 32_000)
                yield time, model, f"{week}-{number}-{conversation}", prompt, output
                prompt += output + about(added)
                time += timedelta(seconds=output / 30 + draw.expovariate(1 / 40))


for week in range(2):
    lines = ["timestamp,model,session_id,prompt_tokens,completion_tokens"]
    lines += (
        ",".join(map(str, (time.isoformat(timespec="milliseconds"), *rest)))
        for time, *rest in sorted(rows_of(week))
    )
    content = gzip.compress("\n".join([*lines, ""]).encode(), mtime=0)
    Path(__file__).with_name(f"week-{week + 45}.csv.gz").write_bytes(content)
