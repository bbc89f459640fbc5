"""Starts what `plan --emit` prints, on loopback, and sends the trace through it. Exits 1 on a miss.

python -m oracle.launches KVREPLAY ENGINES_PYTHON MOONCAKE_TRACE [CASE...]
"""

import asyncio
import json
import os
import random
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from oracle import routers

Rows = list[dict[str, Any]]
ROUTER_URL = "http://127.0.0.1:30000"
# The emitted router, in front of `kvreplay serve`.
ROUTED = {
    "vllm": "--emit vllm --layout colocated --router cache-aware",
    "vllm-pd": "--emit vllm --layout pd --router cache-aware",
    "sglang": "--emit sglang --layout colocated --router cache-aware",
    "sglang-pd": "--emit sglang --layout pd",
}
ONE_NODE = "--model llama-3.1-8b --gpu h100 --gpus 8 --tp 1 --whole-nodes --slo-ttft 30s --seeds 1"
# What a CPU cannot start. vLLM resolves each command's config.
RESOLVED = [
    "--model llama-3.1-8b --layout pd --tp 2 --tier host:200GB --max-model-len 31000",
    "--model llama-3.1-8b --layout colocated --tp 8 --pp 2",
    "--model qwen3-30b-a3b --layout colocated --tp 16 --ep 16 --attention-dp",
]
CONFIGS = {"llama-3.1-8b": "Llama-3.1-8B.json", "qwen3-30b-a3b": "Qwen3-30B-A3B.json"}


def planned(kvreplay: str, trace: Path, options: str) -> tuple[dict[str, Any], list[list[str]]]:
    """The winner, and its commands."""
    command = [kvreplay, "plan", str(trace), "--json", *shlex.split(options)]
    plan = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return plan["winner"], [shlex.split(each["line"]) for each in plan["launch"]["commands"]]


def in_this_environment(router: list[str], tokenizer: str) -> list[str]:
    if router[0] == "python":  # or it would fetch the checkpoint's tokenizer
        return [sys.executable, *router[1:], "--tokenizer-path", tokenizer]
    return [str(routers.TOOLS / router[0]), *router[1:]]


def on_a_cpu(server: list[str], python: str, *names: str) -> list[str]:
    place = server.index("vllm")
    return [*server[:place], *names, python, "-m", "oracle.vllm.stand_in", *server[place + 1 :]]


def is_near(case: str, winner: dict[str, Any], usages: list[Any]) -> bool:
    served = [each for each in usages if each]
    hit_rate, expected = routers.hit_rate_of(served), winner["serving"]["hit_rate"]
    print(
        f"{case} ({winner['name']}): {len(served):,} of {len(usages):,} served; "
        f"hit rate {hit_rate:.1%}, planned {expected:.1%}"
    )
    return len(served) == len(usages) and abs(hit_rate - expected) <= routers.MOST_HIT_GAP


def routed(case: str, kvreplay: str, rows: Rows, model: str, work: Path) -> bool:
    trace = routers.write_rows(rows, work / "trace.jsonl")
    winner, (*_, router) = planned(kvreplay, trace, f"{ONE_NODE} {ROUTED[case]}")
    options = [*shlex.split(winner["command"])[3:], "--speedup", str(routers.SPEEDUP)]
    with routers.serving(kvreplay, work / case, *options) as urls:
        replicas = iter(urls)
        router = [next(replicas) if word.startswith("http://") else word for word in router]
        with routers.started([in_this_environment(router, model)], [ROUTER_URL], work / "log"):
            return is_near(case, winner, asyncio.run(routers.replay(ROUTER_URL, rows)))


def real_vllm(kvreplay: str, python: str, rows: Rows, model: str, work: Path) -> bool:
    """Three servers. Each block of the trace is 16 tokens here, and a reply is shorter alike."""
    blocks = 4000
    rows = [
        row
        | {
            "input_length": 16 * len(row["hash_ids"]) - 1,
            "output_length": 1 + row["output_length"] // 32,
        }
        | {"timestamp": 50 * number}
        for number, row in enumerate(rows)
    ]
    options = (
        f"--emit vllm --model {model} --gpu {three_gpu_node(work)} --gpus 3 --whole-nodes --tp 1"
    )
    options += " --cost roofline --slo-tpot 1s"
    options += f" --layout colocated --router cache-aware --kv-pool {blocks}blocks --block-size 16"
    winner, (*servers, router) = planned(
        kvreplay, routers.write_rows(rows, work / "small.jsonl"), options
    )
    urls = [word for word in router if word.startswith("http://")]
    servers = [on_a_cpu(each, python, f"STAND_IN_BLOCKS={blocks}") for each in servers]

    def tokens_of(row: dict[str, Any]) -> list[int]:
        draws = (random.Random(each).choices(range(100, 40_000), k=16) for each in row["hash_ids"])
        return [token for block in draws for token in block][: row["input_length"]]

    with (
        routers.started(servers, urls, work / "servers.log"),
        routers.started([in_this_environment(router, model)], [ROUTER_URL], work / "log"),
    ):
        usages = asyncio.run(routers.replay(ROUTER_URL, rows, model, tokens_of, speedup=1))
    return is_near("real vLLM", winner, usages)


def three_gpu_node(work: Path) -> Path:
    """Whole nodes are three replicas, and reading the weights takes a stand-in's step."""
    fields = "bf16_flops_per_s = 1e15\nmemory_bytes = 24_000_000_000\nmemory_bytes_per_s = 13.5e9"
    (path := work / "gpu.toml").write_text(f'name = "stand-in"\ngpus_per_node = 3\n{fields}\n')
    return path


def resolved(kvreplay: str, python: str, trace: Path, options: str, work: Path) -> bool:
    """A prompt comes twice, and is too long to compute again in time unless a cache has it."""
    config = trace.parents[2] / "models" / CONFIGS[options.split()[1]]
    (folder := work / config.stem).mkdir(exist_ok=True)
    (folder / "config.json").write_bytes(config.read_bytes())
    row = {"input_length": 30_000, "output_length": 2, "hash_ids": list(range(59))}
    rows = [
        row | {"timestamp": 10_000 * n, "hash_ids": [n % 2 * 100 + i for i in range(59)]}
        for n in range(8)
    ]
    options += f" --emit vllm --gpu h100 --checkpoint {folder} --block-size 512 --time-unit ms"
    options += (
        " --kv-pool 32000tokens --slo-ttft 400ms --attainment 0.7"
        if "--tier" in options
        else " --slo-ttft 30s"
    )
    winner, commands = planned(kvreplay, routers.write_rows(rows, work / "twice.jsonl"), options)
    agrees = True
    for pool in winner["serving"]["pools"]:
        servers = [each for each in commands if "serve" in each]
        server = servers[-1] if pool["role"] == "decode" else servers[0]
        command = on_a_cpu(server, python, "STAND_IN_CONFIG=1")
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr[-3000:])
        theirs = json.loads(done.stdout.splitlines()[-1])
        has_tier = len(pool["stores"]) > 1
        ours = {name: pool[name] for name in ("tp", "pp", "max_batch_tokens", "max_seqs")} | {
            "ranks": pool["tp"] if pool["attention_dp"] else 1,
            "has_ep": pool["ep"] > 1,
            "max_model_len": int(server[server.index("--max-model-len") + 1]),
            "caches_prefixes": True,
            "schedules_ahead": True,
            "connectors": ["NixlConnector"] * (pool["role"] != "colocated")
            + ["OffloadingConnector"] * has_tier,
        }
        verdict = "as simulated" if ours == theirs else (ours, theirs)
        print(f"{winner['name']}, {pool['role']}: {verdict}")
        agrees &= ours == theirs
    return agrees


def main(kvreplay: str, python: str, trace: str, *cases: str) -> int:
    rows, model = routers.first_rows(trace), routers.small_model()
    os.environ["HF_HUB_OFFLINE"] = "1"
    results = []
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        for case in cases or (*ROUTED, "real", "resolved"):
            if case in ROUTED:
                results.append(routed(case, kvreplay, rows, model, work))
            elif case == "real":
                results.append(real_vllm(kvreplay, python, rows, model, work))
            else:
                results += [
                    resolved(kvreplay, python, Path(trace), each, work) for each in RESOLVED
                ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
