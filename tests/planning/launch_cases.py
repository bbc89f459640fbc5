"""Deployments that between them use every flag. As a script, it gives them to the engines' parsers.

    PYTHONPATH=tests python -m planning.launch_cases ENGINES_PYTHON UNPACKED_WHEEL...

It takes those of vllm, vllm-router, sglang and sglang-router, and writes accepted_flags.json.
"""

import json
import shlex
import subprocess
import sys
from itertools import dropwhile
from pathlib import Path

from kvreplay.experiment.resolve import resolve
from kvreplay.experiment.scenario import Scenario
from kvreplay.launch.launch import launch

CASES = {
    "plain": {
        "layout": "colocated",
        "gpus": 2,
        "tp": 1,
        "router": "cache-aware",
        "kv_pool": "20GB",
    },
    "ranks": {
        "layout": "colocated",
        "tp": 4,
        "ep": 4,
        "attention_dp": True,
        "router": "round-robin",
    }
    | {"tier": "host:200GB", "kv_dtype": "fp8", "gpu_memory_utilization": 0.85, "draft_tokens": 2}
    | {"class_by": "tier", "class_": "paid:priority=-1", "dtype": "fp8", "max_batch_tokens": 8192},
    "wide decode": {"model": "deepseek-v3", "gpu": "h200", "gpus": 32, "layout": "2p1d", "tp": 8}
    | {"decode_tp": 16, "decode_ep": 16, "decode_attention_dp": True, "decode_max_num_seqs": 32}
    | {"router": "round-robin", "redundant_experts": 16, "tier": "host:1TB"},
    "own": {
        "model": "kimi-k2",
        "gpu": "h200",
        "gpus": 32,
        "layout": "colocated",
        "router": "least-loaded",
    },
}
OF_ONE_ENGINE = {
    "vllm": {"tp": 8, "pp": 2},
    "sglang": {"queue": "longest-prefix", "scheduler_recv_interval": 10, "cache": "lfu"}
    | {"tier": ["host:400GB", "store:8TB:5GB/s:shared:write-through"]},
}


def launch_with(stack, checkpoint=None, longest=0, **options):
    engine = {"engine": stack} if stack in OF_ONE_ENGINE else {}
    experiment = resolve(engine | options)
    return launch(stack, Scenario(experiment, 16), *experiment.layouts, checkpoint, longest)


def launch_of(engine, case):
    return launch_with(engine, **CASES[case], **(OF_ONE_ENGINE[engine] if case == "own" else {}))


def words_of(command):
    """Without `env` and its names."""
    words = shlex.split(command.line)
    return list(dropwhile(lambda word: word == "env" or word.partition("=")[0].isupper(), words))


def main(python, *wheels):
    accepted = {}
    for engine in ("vllm", "sglang"):
        launches = [launch_of(engine, case) for case in CASES]
        accepted[engine] = {"release": launches[0].release}
        for part in ("server", "router"):
            commands = (c for each in launches for c in each.commands)
            lines = [words_of(c) for c in commands if (c.role == "router") == (part == "router")]
            parser = [python, Path(__file__).with_name("engine_parsers.py"), engine, part]
            subprocess.run([*parser, *wheels], input=json.dumps(lines), text=True, check=True)
            accepted[engine][part] = sorted(
                {w for line in lines for w in line if w.startswith("--")}
            )
    Path(__file__).with_name("accepted_flags.json").write_text(
        json.dumps(accepted, indent=1) + "\n"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
