"""Real routers and AIPerf against `kvreplay serve`, on loopback. Exits 1 on a miss.

python -m oracle.routers KVREPLAY MOONCAKE_TRACE [CASE...]
"""

import asyncio
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import mean, quantiles
from typing import Any

import aiohttp

REQUESTS, SPEEDUP, TRACE_BLOCK = 1500, 5, 512
AIPERF_SECONDS = 60
MODEL, TOKENIZER = "llama-3.1-8b", "HuggingFaceTB/SmolLM2-135M-Instruct"
CLUSTER = ("--model", MODEL, "--gpu", "h100", "--gpus", "8")
MOST_HIT_GAP = 0.02
# The engine, the layout and the router's policy.
ROUTED = {
    "vllm": ("vllm", "colocated", "cache_aware"),
    "sglang": ("sglang", "colocated", "cache_aware"),
    "vllm-pd": ("vllm", "4p4d", "cache_aware"),
    "sglang-pd": ("sglang", "4p4d", "cache_aware"),
    "kv-aware": ("vllm", "colocated", "kv_aware"),
}
TOOLS = Path(sys.executable).parent


def free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


@contextmanager
def serving(kvreplay: str, out: Path, *options: str) -> Iterator[list[str]]:
    """The replicas' addresses, and then the front door's."""
    command = [kvreplay, "serve", "--port", "0", "--out", str(out), *options]
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as server:
        lines = []
        for line in server.stderr:
            lines.append(line)
            if "Ctrl-C" in line:
                break
        try:
            yield re.findall(r"http://[\d.:]+", "".join(lines))
        finally:
            server.send_signal(signal.SIGINT)
            for line in server.communicate()[1].splitlines():
                if line.startswith(("tokens left", "answered", "error")):
                    print(f"  serve: {line}")


@contextmanager
def routing(case: str, replicas: list[str], tokenizer: str, log: Path) -> Iterator[str]:
    (engine, layout, policy), port = ROUTED[case], free_port()
    command = [str(TOOLS / "vllm-router")]
    if engine == "sglang":
        command = [sys.executable, "-m", "sglang_router.launch_router"]
        command += ["--tokenizer-path", tokenizer]
    command += ["--host", "127.0.0.1", "--port", port, "--policy", policy]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    if layout == "colocated":
        command += ["--worker-urls", *replicas]
    else:
        command.append("--vllm-pd-disaggregation" if engine == "vllm" else "--pd-disaggregation")
        for number, url in enumerate(replicas):
            command += ["--prefill" if number < len(replicas) // 2 else "--decode", url]
    with started([command], [url := f"http://127.0.0.1:{port}"], log):
        yield url


@contextmanager
def started(commands: list[list[str]], urls: list[str], log: Path) -> Iterator[None]:
    """Until each answers at its address."""
    with log.open("w") as file:
        streams = {"stdout": file, "stderr": file, "start_new_session": True}
        processes = [subprocess.Popen(command, **streams) for command in commands]
    try:
        for process, url in zip(processes, urls, strict=True):
            while not answers(url):
                if process.poll() is not None:
                    sys.exit(f"{process.args} ended:\n{log.read_text()[-3000:]}")
                time.sleep(0.2)
        time.sleep(3)  # for a router to learn of every replica
        yield
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def answers(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"{url}/v1/models", timeout=1):
        return True
    return False


def text_of(row: dict[str, Any]) -> str:
    """Four bytes a token."""
    blocks = (random.Random(each).randbytes(2 * TRACE_BLOCK).hex() for each in row["hash_ids"])
    return "".join(blocks)[: 4 * row["input_length"]]


async def replay(
    url: str,
    rows: list[dict[str, Any]],
    model: str = MODEL,
    prompt_of: Any = text_of,
    speedup: float = SPEEDUP,
) -> list[dict[str, Any] | None]:
    """Each request's usage; None for one that did not come whole. Every other is streamed."""
    start_s = time.monotonic()

    async def one(session: aiohttp.ClientSession, number: int, row: dict[str, Any]) -> Any:
        await asyncio.sleep(start_s + row["timestamp"] / 1e3 / speedup - time.monotonic())
        body = {"model": model, "prompt": prompt_of(row), "max_tokens": row["output_length"]}
        if number % 2:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        async with session.post(f"{url}/v1/completions", json=body) as response:
            text = await response.text()
        if response.status == 200:
            last = json.loads(re.findall(r"data: (\{.*)", text)[-1] if number % 2 else text)
            if last.get("usage", {}).get("completion_tokens") == row["output_length"]:
                return last["usage"]
        return print(f"  request {number}: {response.status} {text[-200:]!r}")

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        return await asyncio.gather(*(one(session, *each) for each in enumerate(rows)))


def hit_rate_of(usages: list[dict[str, Any]]) -> float:
    cached = sum(
        (each.get("prompt_tokens_details") or {}).get("cached_tokens", 0) for each in usages
    )
    return cached / sum(each["prompt_tokens"] for each in usages)


def simulated(kvreplay: str, trace: Path, *options: str) -> dict[str, Any]:
    command = [kvreplay, "run", str(trace), *CLUSTER, "--json", *options]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["serving"][0]


def write_rows(rows: list[dict[str, Any]], path: Path) -> Path:
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def routed(
    case: str, kvreplay: str, rows: list[dict[str, Any]], tokenizer: str, work: Path
) -> bool:
    engine, layout, policy = ROUTED[case]
    options = ("--engine", engine, "--layout", layout)
    with (
        serving(kvreplay, work / case, *CLUSTER, *options, "--speedup", str(SPEEDUP)) as urls,
        routing(case, urls[:-1], tokenizer, work / f"{case}.log") as url,
    ):
        usages = [each for each in asyncio.run(replay(url, rows)) if each]
    hit_rate = hit_rate_of(usages)
    trace, ours = write_rows(rows, work / "trace.jsonl"), policy.replace("_", "-")
    expected, blind = (
        simulated(kvreplay, trace, *options, "--router", router)["hit_rate"]
        for router in (ours, "least-loaded")
    )
    print(
        f"{case}: {len(usages):,} of {len(rows):,} served; hit rate {hit_rate:.1%}, "
        f"{ours} {expected:.1%}, least-loaded {blind:.1%}"
    )
    is_near = layout != "colocated" or abs(hit_rate - expected) <= MOST_HIT_GAP
    return len(usages) == len(rows) and is_near


def measured(kvreplay: str, rows: list[dict[str, Any]], tokenizer: str, work: Path) -> bool:
    """AIPerf at the front door, in real time."""
    rows = [row for row in rows if row["timestamp"] < 1e3 * AIPERF_SECONDS]
    # The trace's clock ticks every 3 s. Both sides get the same times within a tick.
    for number, row in enumerate(rows):
        rows[number] = row | {"timestamp": round(1e3 * AIPERF_SECONDS * number / len(rows))}
    trace = write_rows(rows, work / "aiperf.jsonl")
    with serving(kvreplay, work / "served", *CLUSTER, "--tokenizer", tokenizer) as urls:
        command = [str(TOOLS / "aiperf"), "profile", "--model", MODEL, "--tokenizer", TOKENIZER]
        command += ["--url", urls[-1], "--endpoint-type", "completions", "--streaming"]
        command += ["--input-file", str(trace), "--custom-dataset-type", "mooncake_trace"]
        command += ["--fixed-schedule", "--use-server-token-count", "--ui-type", "none"]
        command += ["--no-gpu-telemetry", "--no-server-metrics", "--artifact-dir", str(work / "ai")]
        done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout[-2000:] + done.stderr[-2000:])
    lines = (work / "ai" / "profile_export.jsonl").read_text().splitlines()
    records = [json.loads(line)["metrics"] for line in lines]
    expected, is_near = simulated(kvreplay, trace, "--layout", "colocated"), len(lines) == len(rows)
    for ours, theirs in (("ttft_ms", "time_to_first_token"), ("tpot_ms", "inter_token_latency")):
        times = [each[theirs]["value"] for each in records if theirs in each]
        cuts = quantiles(times, n=10, method="inclusive")
        for name, value in (("mean", mean(times)), ("p50", cuts[4]), ("p90", cuts[8])):
            own = expected[ours][name]
            print(f"aiperf, {len(times)} requests: {name} {ours} {value:.1f}, run {own:.1f}")
            is_near &= abs(value - own) <= max(5, 0.05 * own)
    return is_near


def first_rows(trace: str) -> list[dict[str, Any]]:
    return list(map(json.loads, Path(trace).read_text().splitlines()[:REQUESTS]))


def small_model() -> str:
    """Its folder. AIPerf takes only a whole snapshot."""
    os.environ |= {"HF_HUB_OFFLINE": "0", "DO_NOT_TRACK": "1"}
    from huggingface_hub import snapshot_download

    return snapshot_download(TOKENIZER)


def main(kvreplay: str, trace: str, *cases: str) -> int:
    rows, tokenizer = first_rows(trace), small_model()

    with tempfile.TemporaryDirectory() as folder:
        results = [
            routed(case, kvreplay, rows, tokenizer, Path(folder))
            if case in ROUTED
            else measured(kvreplay, rows, tokenizer, Path(folder))
            for case in cases or (*ROUTED, "aiperf")
        ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
