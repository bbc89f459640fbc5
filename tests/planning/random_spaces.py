"""Seeded spaces of deployments, and each search's answer for one, without the checks of it."""

import random

from kvreplay.executors.executor import Inline
from kvreplay.progress import ignore_progress
from kvreplay.search.plan.replicas import usable_replicas
from kvreplay.search.plan.seeds import Draws
from kvreplay.search.plan.settings import plan_settings
from kvreplay.search.plan.space import Space
from kvreplay.search.plan.trials import TrialRunner
from planning.small_traces import chat_rows


def random_space(seed, requests=30, gpus=6):
    dice = random.Random(seed)
    rows = chat_rows(
        seed, requests, dice.uniform(1, 5) * gpus, output_tokens=(0, dice.choice([20, 200]))
    )
    options = {
        "model": dice.choice(["llama-3.1-8b", "qwen3-30b-a3b"]),
        "gpu": ["h100"],
        "gpus": gpus,
        "tp": dice.choice([[1], [1, 2], [2]]),
        "router": dice.sample(["kv-aware", "round-robin", "least-loaded", "llm-d"], 2),
        "slo_ttft": dice.uniform(0.2, 0.8),
        "slo_tpot": dice.choice([0.012, 0.02, 0.05]),
        "attainment": dice.choice([0.75, 0.9, 0.95]),
        "max_seqs": 64,
        "max_batch_tokens": 4096,
    }
    extras = [
        {},
        {"gpu": ["h100", "h200"], "price": {"h100": 2, "h200": 2.7}},
        {"decode_tp": [1, 2]},
        {"tier": "host:64GB", "price": {"h100": 2, "host": 0.2}},
        {"concurrency": 2 * gpus},
    ]
    return rows, options | dice.choice(extras)


def winner_by(kind, rows, options):
    """Its cost and its `run` options, or None."""
    asked, _ = plan_settings(options)
    draws = Draws(rows, asked.base.experiment.load, ignore_progress).first(1)
    space = Space(asked, usable_replicas(asked)[0], draws[0].block_size)
    search = kind(space, TrialRunner.of(space, draws), Inline(), ignore_progress)
    leader = search.leader(search.answer().best.values())
    return (leader.cost, space.options(leader.point)) if search.meets(leader) else None
