"""Small traces, and ways to look into what was saved."""

import json
import random
import subprocess
import sys
from html.parser import HTMLParser

SMALL = {"model": "llama-3.1-8b", "gpu": "h100", "gpus": 3}
SMALL_FLAGS = [word for name, value in SMALL.items() for word in (f"--{name}", str(value))]


def chat_rows(conversations=12, turns=5, seed=0):
    """Conversations that share a system prompt and grow a turn at a time, in 512-token blocks."""
    generator, rows = random.Random(seed), []
    for conversation in range(conversations):
        ids, now = [0, 1], generator.uniform(0, 10_000)
        for _ in range(turns):
            ids += [
                1000 * (conversation + 1) + len(ids) + n for n in range(generator.randint(1, 5))
            ]
            lengths = {"input_length": 512 * len(ids), "output_length": generator.randint(1, 60)}
            rows.append({"timestamp": round(now), **lengths, "hash_ids": list(ids)})
            now += generator.uniform(200, 2000)
    return sorted(rows, key=lambda row: row["timestamp"])


def write_trace(path, rows=None):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows or chat_rows()))
    return path


def contents(folder):
    """Hidden files too."""
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def summary_in(folder):
    return json.loads((folder / "summary.json").read_text())


def in_shell(command):
    """Run a command from a page as a user would paste it."""
    program = 'kvreplay() { "$0" -m kvreplay "$@"; }; '
    done = subprocess.run(["bash", "-c", program + command, sys.executable], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


class Page(HTMLParser):
    """The tags of report.html, and the text within each kind."""

    def __init__(self, folder):
        super().__init__()
        self.tags, self.attributes, self._open, self._texts = set(), set(), [], {}
        self.feed((folder / "report.html").read_text(encoding="utf-8"))

    def texts(self, tag):
        return ["".join(pieces).strip() for pieces in self._texts.get(tag, [])]

    @property
    def text(self):
        return self.texts("body")[0]

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)
        if tag not in ("meta", "link"):
            self._open.append([])
            self._texts.setdefault(tag, []).append(self._open[-1])

    def handle_endtag(self, tag):
        self._open.pop()

    def handle_data(self, data):
        for pieces in self._open:
            pieces.append(data)
