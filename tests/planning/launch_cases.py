"""Deployments that between them use every flag. As a script, it gives them to the engines' parsers.

    PYTHONPATH=tests python -m planning.launch_cases UNPACKED_WHEEL...

It takes those of vllm, vllm-router, sglang and sglang-router, and writes accepted_flags.json.
"""

import json
import shlex
import subprocess
import sys
from pathlib import Path

from kvreplay.experiment.resolve import resolve
from kvreplay.experiment.scenario import Scenario
from kvreplay.launch.commands import launch

CASES = {
    "plain": {"layout": "colocated", "gpus": 2, "tp": 1, "router": "cache-aware"},
    "ranks": {"layout": "colocated", "tp": 4, "ep": 4, "attention_dp": True, "router": "random"}
    | {"tier": "host:200GB", "kv_dtype": "fp8", "gpu_memory_utilization": 0.85, "draft_tokens": 2}
    | {"class_by": "tier", "class_": "paid:priority=-1", "queue": "longest-prefix"}
    | {"max_batch_tokens": 8192, "scheduler_recv_interval": 10, "cache": "lfu"},
    "wide decode": {"model": "deepseek-v3", "gpu": "h200", "gpus": 32, "layout": "2p1d", "tp": 8}
    | {"decode_tp": 16, "decode_ep": 16, "decode_attention_dp": True, "decode_max_num_seqs": 32}
    | {"router": "round-robin", "redundant_experts": 16},
    "odd": {"layout": "1p1d-conditional", "tp": 4, "ep": 2, "tier": "ssd:1TB:7GB/s", "ttl": "5min"},
}


def launch_of(engine, case):
    experiment = resolve({"engine": engine} | CASES[case])
    return launch(engine, Scenario(experiment, 16), *experiment.layouts)


def main(wheels):
    accepted = {}
    for engine in ("vllm", "sglang"):
        launches = [launch_of(engine, case) for case in CASES]
        accepted[engine] = {"release": launches[0].release}
        for part in ("server", "router"):
            commands = (c for each in launches for c in each.commands)
            lines = [
                shlex.split(c.line) for c in commands if (c.role == "router") == (part == "router")
            ]
            parser = [sys.executable, Path(__file__).with_name("engine_parsers.py"), engine, part]
            subprocess.run([*parser, *wheels], input=json.dumps(lines), text=True, check=True)
            accepted[engine][part] = sorted(
                {w for line in lines for w in line if w.startswith("--")}
            )
    Path(__file__).with_name("accepted_flags.json").write_text(
        json.dumps(accepted, indent=1) + "\n"
    )


if __name__ == "__main__":
    main(sys.argv[1:])
