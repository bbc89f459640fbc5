"""What `kvreplay record` adds to TTFT, and whether it holds many streams. Exits 1 on a miss.

python benchmarks/record.py
"""

import asyncio
import json
import multiprocessing
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median, quantiles

import aiohttp
from aiohttp import web

PROMPT_TOKENS = 30_000
PAIRS = 300
STREAMS = 200
STREAM_TOKENS = 100
TOKEN_GAP_S = 0.02
MAX_ADDED_MS = 5


def event(data: dict) -> bytes:
    return f"data: {json.dumps(data)}\n\n".encode()


def run_upstream(listener: socket.socket) -> None:
    together = asyncio.Barrier(STREAMS)

    async def complete(request: web.Request) -> web.StreamResponse:
        tokens = (await request.json())["max_tokens"]
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for token in range(tokens):
            await response.write(event({"choices": [{"delta": {"content": "word"}}]}))
            if tokens > 1:  # no stream goes on until all have begun
                await (asyncio.sleep(TOKEN_GAP_S) if token else together.wait())
        usage = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": tokens}
        await response.write(event({"choices": [{"finish_reason": "length"}], "usage": usage}))
        return response

    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    web.run_app(app, sock=listener, backlog=1024, print=None)


async def ask(session: aiohttp.ClientSession, url: str, tokens: int) -> tuple[float, int]:
    """The TTFT in milliseconds of a prompt never seen before, and the tokens that came."""
    messages = [{"role": "user", "content": random.randbytes(2 * PROMPT_TOKENS).hex()}]
    body = json.dumps({"messages": messages, "stream": True, "max_tokens": tokens}).encode()
    start_s = time.perf_counter()
    async with session.post(f"{url}/v1/chat/completions", data=body) as response:
        first = await response.content.readline()
        ttft_ms = 1000 * (time.perf_counter() - start_s)
        return ttft_ms, (first + await response.content.read()).count(b"word")


async def measure(direct: str, proxied: str) -> tuple[dict[str, list[float]], int]:
    ttfts_ms: dict[str, list[float]] = {direct: [], proxied: []}
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        for _ in range(PAIRS):  # with no pause, so each request meets the hashing of earlier ones
            for url, times in ttfts_ms.items():
                times.append((await ask(session, url, 1))[0])
        streams = [ask(session, proxied, STREAM_TOKENS) for _ in range(STREAMS)]
        results = await asyncio.wait_for(asyncio.gather(*streams), 120)
    return ttfts_ms, sum(tokens == STREAM_TOKENS for _, tokens in results)


def main() -> int:
    listener = socket.create_server(("127.0.0.1", 0))
    direct = f"http://127.0.0.1:{listener.getsockname()[1]}"
    multiprocessing.Process(target=run_upstream, args=(listener,), daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "traffic.jsonl"
        flags = ["--upstream", direct, "--out", str(out), "--port", "0"]
        command = [sys.executable, "-m", "kvreplay", "record", *flags]
        recorder = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        try:
            proxied = re.search(r"http://\S+", recorder.stderr.readline())[0]
            ttfts_ms, whole = asyncio.run(measure(direct, proxied))
        finally:
            recorder.terminate()
            recorder.communicate()
        outputs = [json.loads(line)["output_length"] for line in out.read_text().splitlines()]
    for name, times in zip(("direct", "recorded"), ttfts_ms.values(), strict=True):
        print(f"{name}: TTFT median {median(times):.2f} ms, p99 {quantiles(times, n=100)[98]:.2f}")
    added_ms = median(ttfts_ms[proxied]) - median(ttfts_ms[direct])
    recorded = outputs.count(STREAM_TOKENS)
    print(f"added to the median: {added_ms:.2f} ms (at most {MAX_ADDED_MS})")
    print(f"of {STREAMS} streams at once: {whole} arrived whole, {recorded} recorded")
    is_complete = whole == recorded == STREAMS and outputs.count(1) == PAIRS
    return int(added_ms > MAX_ADDED_MS or not is_complete)


if __name__ == "__main__":
    sys.exit(main())
