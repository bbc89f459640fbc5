"""A `kvreplay serve` of the test's own, and a small client."""

import http.client
import json
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

from prometheus_client.parser import text_string_to_metric_families

MODEL = "llama-3.1-8b"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_MAIN = "from kvreplay.cli.app import program; program()"


class Served:
    def __init__(self, *options):
        command = [sys.executable, "-c", _MAIN, "serve", "--model", MODEL, "--port", "0"]
        self.process = subprocess.Popen(
            [*command, *map(str, options)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.banner = ""
        while "Ctrl-C" not in self.banner and (line := self.process.stderr.readline()):
            self.banner += line
        self.ports = [int(each) for each in re.findall(r"http://127.0.0.1:(\d+)", self.banner)]

    def send(self, place, path, body=None, headers=None):
        """`place` is a replica, or -1 for the front door. Its answer is yet to be read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.ports[place], timeout=60)
        content = body if body is None or isinstance(body, bytes) else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, content, headers or {})
        return connection

    def call(self, *request, **more):
        return answer(self.send(*request, **more))

    def metrics(self, replica):
        families = text_string_to_metric_families(self.call(replica, "/metrics")[1])
        return {
            s.name
            + "".join(f":{v}" for k, v in s.labels.items() if k == "finished_reason"): s.value
            for family in families
            for s in family.samples
        }

    def until(self, replica, name, value):
        for _ in range(3000):
            if self.metrics(replica)[name] == value:
                return True
            time.sleep(0.01)
        return False

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        return self.process.communicate(timeout=60)


def answer(connection):
    """The status, and the JSON, the events of a stream, or else the text."""
    with connection.getresponse() as response:
        text, kind = response.read().decode(), response.getheader("content-type", "")
    connection.close()
    if "event-stream" in kind:
        *events, last = re.findall(r"data: (.*)\n\n", text)
        assert last == "[DONE]"
        return response.status, list(map(json.loads, events))
    return response.status, json.loads(text) if "json" in kind else text


@contextmanager
def served(*options):
    server = Served(*options)
    try:
        assert server.ports, server.banner
        yield server
    finally:
        server.process.kill()
        server.process.communicate()


def tokens(start, count, max_tokens=4, **fields):
    return {"prompt": list(range(start, start + count)), "max_tokens": max_tokens, **fields}


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]
