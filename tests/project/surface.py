"""The names that a program can rely on, as a sorted list of facts.

Given a release's checkout, and with that release installed, this prints the facts whose names its
manual shows: `python tests/project/surface.py CHECKOUT > tests/project/release-COMMIT.txt`.
"""

import contextlib
import dataclasses
import inspect
import io
import json
import re
import sys
import tempfile
from pathlib import Path

import polars as pl
import typer

import kvreplay
from kvreplay.cli.app import build_app, main

ROOT = Path(__file__).resolve().parents[2]
TRACE = ROOT / "tests" / "reports" / "version1" / "chat.jsonl"
MEASURED = (
    "model,gpu,concurrency,isl,osl,ttft_mean_ms,tpot_mean_ms\nllama-3.1-8b,h100,1,64,4,30,7\n"
)
COMMANDS = [
    "run TRACE --gpus 2 --tier host:1GB --out FOLDER/run",
    "curve TRACE --cache fifo --out FOLDER/curve",
    "plan TRACE --gpus 2 --price h20=1 --workers 1 --out FOLDER/plan",
    "sweep SWEEP --workers 1 --out FOLDER/sweep",
    "frontier TRACE --gpus 2 --workers 1",
    "inspect DEMO",
    *(
        f"roofline {table}"
        for table in ("", "decode", "prefill", "threshold", "step", "attention", "gemm")
    ),
    "models deepseek-v3.2 gpt-oss-20b qwen3.5-35b-a3b",
    "gpus h100",
    "validate FOLDER/measured.csv",
    "calibrate FOLDER/measured.csv --out FOLDER/profile.json",
]
# Their constructors take the package's own objects, so only the functions call them.
RESULTS = ("Result", "Curve", "Plan", "Sweep", "Frontier", "LogComparison", "Trace")
PLUGINS = ("Router", "QueueOrder", "EvictionPolicy", "CostModel")


def signature(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        position = place if each.kind is each.POSITIONAL_OR_KEYWORD else each.kind.name
        default = "" if each.default is each.empty else f" = {each.default!r}"
        yield f"argument {name}: {position} {each.name}{default}"


def library():
    for name in kvreplay.__all__:
        value = getattr(kvreplay, name)
        yield f"name {name}"
        if inspect.isfunction(value):
            yield from signature(name, value)
        if not inspect.isclass(value):
            continue
        if issubclass(value, Exception):
            yield from (f"error {name} is a {base.__name__}" for base in value.__mro__[1:-1])
        elif issubclass(value, tuple):
            yield from (f"attribute {name}.{field}" for field in value._fields)
        else:
            yield from members(name, value)


def members(name, kind):
    # Each line names methods that are enough for a subclass.
    required = set(getattr(kind, "__abstractmethods__", ()))
    choices = (required, *(required | {each} for each in vars(kind) if each[0] != "_"))
    for enough in choices if name in PLUGINS else ():
        yield f"abstract {name}: {' '.join(sorted(enough))}"
    for member, value in inspect.getmembers(kind):
        if not member.startswith("_") or member == "__len__":
            yield f"attribute {name}.{member}"
        is_called = not member.startswith("_") or (member == "__init__" and name not in RESULTS)
        if is_called and inspect.isfunction(value):
            yield from signature(f"{name}.{member}", value)
    if dataclasses.is_dataclass(kind):
        yield from (f"attribute {name}.{field.name}" for field in dataclasses.fields(kind))


def flags(command, path="kvreplay"):
    for parameter in command.params:
        repeats = " repeats" if getattr(parameter, "multiple", False) else ""
        names = [name for name in parameter.opts if name.startswith("-")]
        yield from (f"flag {path} {name}{each}" for name in names for each in {"", repeats})
    for name, below in getattr(command, "commands", {}).items():
        yield f"command {path} {name}"
        yield from flags(below, f"{path} {name}")


def keys(value, path):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}"
            yield from keys(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from keys(inner, f"{path}[]")


def outputs(folder):
    (folder / "measured.csv").write_text(MEASURED)
    paths = {
        "TRACE": TRACE,
        "SWEEP": TRACE.with_name("sweep.toml"),
        "DEMO": ROOT / "traces" / "w600.jsonl",
    }
    for command in COMMANDS:
        words = [
            str(paths.get(word, word)).replace("FOLDER", str(folder)) for word in command.split()
        ]
        with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
            main([*words, "--json"])
        name = command.strip() if command.startswith("roofline") else words[0]
        yield from keys(json.loads(out.getvalue()), f"json {name} ")
    for table in folder.glob("*/*.parquet"):
        for column, kind in pl.read_parquet_schema(table).items():
            yield f"column {table.parent.name}/{table.name} {column} {kind}"


def surface():
    with tempfile.TemporaryDirectory() as folder:
        commands = flags(typer.main.get_command(build_app([])))
        return sorted({*library(), *commands, *outputs(Path(folder))})


def shown_in(checkout, facts):
    """The manual points to `--help` for the flags, and to the schemas for the summaries' keys."""
    pages = ["README.md", "docs/*.md", "examples/*.py", "schemas/*summary.schema.json"]
    text = " ".join(path.read_text("utf-8") for page in pages for path in checkout.glob(page))
    words = set(re.findall(r"\w+", text))
    for fact in facts:
        kind, _, rest = fact.partition(" ")
        names = re.findall(r"[A-Za-z_]\w*", rest.partition(" = ")[0])
        if kind in ("json", "column"):
            names = names[-1:] if kind == "json" else rest.split()[1:2]
        if kind in ("flag", "command", "error") or words >= {*names} - {
            "self",
            "__init__",
            "__len__",
            "VAR_KEYWORD",
        }:
            yield fact


if __name__ == "__main__":
    print(*shown_in(Path(sys.argv[1]), surface()), sep="\n")
