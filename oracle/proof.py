"""Record, compare, calibrate, plan, export and send, on vLLM's real server. Exits 1 on a miss.

python -m oracle.proof KVREPLAY ENGINES_PYTHON [proxy|middleware...]

For the middleware, ENGINES_PYTHON must have kvreplay too. All is on loopback.
"""

import asyncio
import contextlib
import json
import os
import random
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import aiohttp
from pyarrow import parquet

from oracle import launches, routers

AGENTS, SECONDS, CANCELLED, BLOCKS, GROWTH = 4, 75, 0.15, 20_000, 4
PLANTED = "Zanzibar-7731"
URL = "http://127.0.0.1:8000"
TOOL = {"name": "read", "description": PLANTED, "parameters": {"type": "object"}}
# The model's own has no tools.
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
    "\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' }}"
)
GPU = """name = "stand-in"
bf16_flops_per_s = 4e12
memory_bytes = 24_000_000_000
memory_bytes_per_s = 17e9
"""


def text(draw: random.Random, least: int, most: int) -> str:
    words = ("open", "line", "value", "error", "class", "return", "import", "while", "with", "from")
    return f"{PLANTED} " + " ".join(draw.choices(words, k=draw.randint(least, most)))


async def turn(session: Any, url: str, body: dict[str, Any], events: int | None) -> dict[str, Any]:
    """The reply, as far as it had come after so many events."""
    said, name, arguments = "", "", ""
    async with session.post(f"{url}/v1/chat/completions", json=body) as response:
        response.raise_for_status()
        async for line in response.content:
            if line.startswith(b"data: {"):
                delta = json.loads(line[6:])["choices"][0]["delta"]
                said += delta.get("content") or ""
                for call in delta.get("tool_calls") or ():
                    name += call["function"].get("name") or ""
                    arguments += call["function"].get("arguments") or ""
                if events is not None and (events := events - 1) == 0:
                    response.close()
                    return {"role": "assistant", "content": said or "Stopped."}
    calls = [{"id": "c", "type": "function", "function": {"name": name, "arguments": arguments}}]
    return {"role": "assistant", "content": said} | ({"tool_calls": calls} if name else {})


async def agents(url: str, model: str) -> int:
    """How many requests they sent. They ask for no counts and no token ids."""
    end_s, system = time.monotonic() + SECONDS, text(random.Random(0), 600, 600)

    async def agent(session: Any, draw: random.Random) -> int:
        sent, messages = 0, []
        await asyncio.sleep(3 * draw.random())
        while time.monotonic() < end_s:
            if not messages or draw.random() < 0.15:
                messages = [{"role": "system", "content": system}]
            role = "tool" if "tool_calls" in messages[-1] else "user"
            messages.append({"role": role, "content": text(draw, 30, 300), "tool_call_id": "c"})
            body = {"model": model, "messages": messages, "stream": True, "user": PLANTED}
            body["tools"] = [{"type": "function", "function": TOOL}]
            events = draw.randint(3, 10) if draw.random() < CANCELLED else None
            messages.append(await turn(session, url, body, events))
            sent += 1
            await asyncio.sleep(draw.uniform(0.2, 2))
        return sent

    async with aiohttp.ClientSession(headers={"authorization": f"Bearer {PLANTED}"}) as session:
        return sum(
            await asyncio.gather(*(agent(session, random.Random(n + 1)) for n in range(AGENTS)))
        )


@contextmanager
def proxy(kvreplay: str) -> Iterator[str]:
    command = [kvreplay, "record", "--upstream", URL, "--out", "traffic.jsonl"]
    with open("recorder.log", "w") as log, subprocess.Popen(command, stderr=log) as recorder:
        while not routers.answers(url := "http://127.0.0.1:8100") and recorder.poll() is None:
            time.sleep(0.2)
        try:
            yield url
        finally:
            recorder.send_signal(signal.SIGINT)


def run(kvreplay: str, line: str) -> str:
    tool, *words = shlex.split(line)
    program = kvreplay if tool == "kvreplay" else str(routers.TOOLS / tool)
    done = subprocess.run([program, *words], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{line}\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def record(case: str, kvreplay: str, python: str, model: str) -> int:
    server = f"env vllm serve {model} --host 127.0.0.1 --port 8000 --enable-prompt-tokens-details"
    server += " --enable-prefix-caching --max-num-batched-tokens 2048"
    server += " --enable-auto-tool-choice --tool-call-parser hermes --chat-template template.jinja"
    names = ["KVREPLAY_RECORD_OUT=traffic.jsonl"]
    if case == "middleware":
        server += " --middleware kvreplay.record.middleware.RecordMiddleware"
    with stand_in(server, python, *names):
        if case == "proxy":
            with proxy(kvreplay) as url:
                return asyncio.run(agents(url, model))
        sent = asyncio.run(agents(URL, model))
        time.sleep(2)  # the server is killed, and not stopped
        return sent


def stand_in(line: str, python: str, *names: str) -> Any:
    names = (*names, f"STAND_IN_BLOCKS={BLOCKS}", "STAND_IN_AGENT=1")
    command = launches.on_a_cpu(shlex.split(line), python, *names)
    return routers.started([command], [URL], Path(f"server-{len(names)}.log"))


def proves(case: str, kvreplay: str, python: str, model: str) -> bool:
    Path("template.jinja").write_text(TEMPLATE)
    Path("gpu.toml").write_text(GPU)
    sent = record(case, kvreplay, python, model)
    lines = list(map(json.loads, Path("traffic.jsonl").read_text().splitlines()))
    leaks = [p.name for p in Path().glob("*.[jl][so]*") if PLANTED in p.read_text()]
    cancelled = sum(line.get("status") == "cancelled" for line in lines)
    print(f"{case}: {len(lines)} of {sent} recorded, {cancelled} cancelled; leaks: {leaks}")

    served = f"--model {model} --gpu gpu.toml --tp 1 --kv-pool {BLOCKS}blocks"
    served += " --max-num-batched-tokens 2048"
    run(kvreplay, f"kvreplay compare traffic.jsonl {served} --gpus 1 --out compared")
    rows = parquet.read_table("compared/requests.parquet").to_pylist()
    known = [row for row in rows if row["observed_cached_tokens"] is not None]
    right = sum(row["observed_cached_tokens"] == row["predicted_cached_tokens"] for row in known)
    print(f"  hits right on {right} of the {len(known)} requests that have a count")

    run(kvreplay, f"kvreplay calibrate traffic.jsonl {served} --gpus 1")
    line = f"kvreplay plan traffic.jsonl {served} --cost profile.json --growth {GROWTH} --json"
    line += " --layout colocated"  # a CPU cannot send KV
    plan = json.loads(run(kvreplay, line))
    start, export, send, fit, again = (step["line"] for step in plan["proof"]["steps"])
    run(kvreplay, export)
    with stand_in(start, python):
        run(kvreplay, f"{send} --ui-type none --tokenizer {routers.TOKENIZER}")
    compared = fit.replace("calibrate", "compare").replace("--out proof-profile.json", "--json")
    measured = json.loads(run(kvreplay, f"{compared} --cost profile.json"))["metrics"]
    print(f"  {plan['winner']['name']}; AIPerf sent {measured['e2e_ms']['requests']} requests")
    holds = len(lines) == sent and not leaks and right >= 0.99 * len(known)
    for name in ("ttft_ms", "tpot_ms"):
        low, high = plan["proof"][name]
        mean, planned = measured[name]["observed_mean"], plan["winner"]["serving"][name]["mean"]
        print(f"  mean {name} {mean:.1f}, expected {low:.1f} to {high:.1f}; fleet {planned:.1f}")
        holds &= low <= mean <= high
    run(kvreplay, fit)
    print(f"  planned again: {json.loads(run(kvreplay, f'{again} --json'))['winner']['name']}")
    return holds


def main(kvreplay: str, python: str, *cases: str) -> int:
    model, results = routers.small_model(), []
    kvreplay, python = os.path.abspath(kvreplay), os.path.abspath(python)
    os.environ |= {"HF_HUB_OFFLINE": "1", "PYTHONPATH": os.getcwd(), "VLLM_NO_USAGE_STATS": "1"}
    for case in cases or ("proxy", "middleware"):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            os.environ["XDG_CONFIG_HOME"] = f"{folder}/settings"
            results.append(proves(case, kvreplay, python, model))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
