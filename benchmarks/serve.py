"""Whether `kvreplay serve` holds many streams on time, as a client sees it. Exits 1 on a miss.

python benchmarks/serve.py

Every step takes the same time here, so a stream's tokens are due at even gaps. A token is late by
how much longer it took than the stream's most punctual one.
"""

import asyncio
import json
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import uvloop

import kvreplay

STREAMS, TOKENS, GAP_S = 500, 1000, 0.02
MOST_LATE_MS = 20


class EvenSteps(kvreplay.CostModel):
    def seconds(self, step: kvreplay.Step) -> float:
        return GAP_S


class Stream(asyncio.Protocol):
    def __init__(self) -> None:
        self.times_s: list[float] = []
        self.done = asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self.times_s += [time.monotonic()] * data.count(b'" the"')
        if b"[DONE]" in data:
            self.done.set()


async def stream(port: int, number: int) -> list[float]:
    await asyncio.sleep(number * 2e-3)
    messages = [{"role": "user", "content": f"{number} " * 500}]
    body = json.dumps({"messages": messages, "stream": True, "max_tokens": TOKENS})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n"
    transport, reply = await asyncio.get_running_loop().create_connection(Stream, "127.0.0.1", port)
    transport.write((head + body).encode())
    await reply.done.wait()
    transport.close()
    return reply.times_s


async def streams(port: int) -> list[list[float]]:
    return await asyncio.gather(*(stream(port, number) for number in range(STREAMS)))


def main() -> int:
    command = [str(Path(sys.executable).parent / "kvreplay"), "serve", "--port", "0"]
    command += ["--model", "llama-3.1-8b", "--cost", "serve.EvenSteps"]
    with subprocess.Popen(
        command,
        cwd=Path(__file__).parent,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as server:
        assert server.stderr
        door = next(line for line in server.stderr if line.startswith(("front door", "error")))
        try:
            times_s = np.array(uvloop.run(streams(int(re.findall(r":(\d+)$", door)[0]))))
        finally:
            server.send_signal(signal.SIGINT)
        said = [line for line in server.communicate()[1].splitlines() if " late" in line]
    offsets_ms = 1e3 * (times_s - GAP_S * np.arange(TOKENS))
    p50, p99 = np.percentile(offsets_ms - offsets_ms.min(axis=1, keepdims=True), [50, 99])
    print(f"{STREAMS} streams of {1 / GAP_S:g} tokens a second: {p50:.1f} ms late, p99 {p99:.1f}")
    print(*(f"serve: {line}" for line in said), sep="\n")
    return int(p99 > MOST_LATE_MS)


if __name__ == "__main__":
    sys.exit(main())
