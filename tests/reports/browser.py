"""Headless Chromium, driven over a pipe with the DevTools protocol, with its network cut off."""

import json
import os
import signal
from select import select

_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--hide-scrollbars",
    "--remote-debugging-pipe",
)
_PATIENCE_S = 90


class Browser:
    def __init__(self, program, profile):
        is_root = hasattr(os, "geteuid") and os.geteuid() == 0
        its_input, self._to = os.pipe()
        self._from, its_output = os.pipe()
        spare = max(its_input, its_output) + 10
        # Chromium reads commands from descriptor 3 and answers on 4.
        moves = [(its_input, spare), (its_output, spare + 1), (spare, 3), (spare + 1, 4)]
        self._process = os.posix_spawn(
            program,
            [program, *_FLAGS, *["--no-sandbox"] * is_root, f"--user-data-dir={profile}"],
            os.environ,
            file_actions=[
                *((os.POSIX_SPAWN_DUP2, *move) for move in moves),
                *((os.POSIX_SPAWN_OPEN, out, os.devnull, os.O_WRONLY, 0) for out in (1, 2)),
            ],
            setsid=True,
        )
        os.close(its_input)
        os.close(its_output)
        self._unread, self._sent, self._session, self._events = b"", 0, {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Log", "Runtime", "Network"):
            self.call(f"{domain}.enable")
        speeds = {"latency": 0, "downloadThroughput": 0, "uploadThroughput": 0}
        self.call("Network.emulateNetworkConditions", offline=True, **speeds)

    def close(self):
        os.killpg(self._process, signal.SIGKILL)
        os.waitpid(self._process, 0)
        os.close(self._to)
        os.close(self._from)

    def open(self, path, width):
        self._events = []
        screen = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **screen)
        self.call("Page.navigate", url=path.absolute().as_uri())
        while not self._seen("Page.loadEventFired"):
            self._events.append(self._read())

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def console(self):
        """Every message and exception since the page was opened."""
        return self._seen("Log.entryAdded", "Runtime.consoleAPICalled", "Runtime.exceptionThrown")

    def fetched(self):
        urls = [event["request"]["url"] for event in self._seen("Network.requestWillBeSent")]
        return [url for url in urls if not url.startswith("data:")]

    def call(self, method, **params):
        self._sent += 1
        message = {"id": self._sent, "method": method, "params": params} | self._session
        os.write(self._to, json.dumps(message).encode() + b"\0")
        while (answer := self._read()).get("id") != self._sent:
            self._events.append(answer)
        assert "error" not in answer, answer
        return answer["result"]

    def _seen(self, *methods):
        return [event["params"] for event in self._events if event.get("method") in methods]

    def _read(self):
        while b"\0" not in self._unread:
            assert select([self._from], [], [], _PATIENCE_S)[0], "Chromium does not answer"
            piece = os.read(self._from, 1 << 20)
            assert piece, "Chromium has ended"
            self._unread += piece
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)
