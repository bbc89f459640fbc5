import re
import subprocess
import sys
import types
import typing
from collections.abc import Sequence

import pytest
from msgspec import structs

import kvreplay
from kvreplay.config.options import ALIASES
from kvreplay.cost.options import HardwareOptions
from kvreplay.executors.options import ExecutorOptions
from kvreplay.experiment.options import CHANGE_THE_FLEET, RUN_OPTIONS, ReplayOptions
from kvreplay.search.curve.options import CurveOptions
from kvreplay.search.frontier.options import FrontierOptions
from kvreplay.search.plan.options import PlanOptions, SpaceOptions
from kvreplay.trace.options import TraceOptions

PAGES = [
    "README.md",
    "docs/library.md",
    "docs/plugins.md",
    "docs/planning.md",
    "docs/guide-research.md",
]
MISTAKES = [
    'kvreplay.run("t", ruoter="random")',
    'kvreplay.run("t", gpus="eight")',
    'kvreplay.run("t", tp=[1, 2])',
    'kvreplay.run("t", router=kvreplay.QueueOrder)',
    'kvreplay.plan("t", attainment="most")',
    'kvreplay.curve("t", gpus=8)',
    'kvreplay.sweep("t", gpus=8)',
    'kvreplay.read_trace("t", cache="lru")',
    'kvreplay.run("t").summary.servings',
]


def plain_types(hint):
    """The types of single values that a hint allows, with `Sequence` if it allows several."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Annotated:
        return plain_types(arguments[0])
    if origin is Sequence or (origin is tuple and arguments[-1] is ...):
        return {Sequence} | plain_types(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return set().union(*map(plain_types, arguments))
    return {hint} & {bool, int, float, str}


@pytest.mark.parametrize(
    ("keywords", "groups"),
    [
        (kvreplay.TraceKeywords, [TraceOptions]),
        (kvreplay.RunKeywords, RUN_OPTIONS),
        (kvreplay.CurveKeywords, [CurveOptions, ReplayOptions, HardwareOptions, TraceOptions]),
        (kvreplay.PlanKeywords, [SpaceOptions, PlanOptions, ExecutorOptions, *RUN_OPTIONS]),
        (kvreplay.FrontierKeywords, [FrontierOptions, SpaceOptions, ExecutorOptions, *RUN_OPTIONS]),
        (kvreplay.SweepKeywords, [ExecutorOptions]),
    ],
)
def test_the_keywords_are_the_options_with_their_types(keywords, groups):
    options = {f.name: plain_types(f.type) for g in reversed(groups) for f in structs.fields(g)}
    options |= {alias: options[name] for alias, name in ALIASES.items() if name in options}
    if SpaceOptions in groups:
        options = {name: kinds for name, kinds in options.items() if name not in CHANGE_THE_FLEET}
    options.pop("class", None)  # Python reserves it, so the keyword is `class_`
    hints = typing.get_type_hints(keywords)
    assert {name: plain_types(hint) for name, hint in hints.items()} == options


def test_mypy_accepts_the_manual_and_the_examples_and_rejects_mistakes(root, tmp_path):
    for number, page in enumerate(PAGES):
        blocks = re.findall(r"^```python\n(.*?)^```", (root / page).read_text("utf-8"), re.S | re.M)
        (tmp_path / f"page{number}.py").write_text("\n".join(blocks), "utf-8")
    (tmp_path / "mistakes.py").write_text("\n".join(["import kvreplay", *MISTAKES]))
    files = [*tmp_path.glob("*.py"), *(root / "examples").glob("*.py")]
    command = [sys.executable, "-m", "mypy", "--strict", "--config-file=", *files]
    found = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path).stdout
    places = set(re.findall(r"(\w+)\.py:(\d+): error", found))
    assert places == {("mistakes", str(line + 2)) for line in range(len(MISTAKES))}, found


def test_every_public_name_loads():
    assert [name for name in kvreplay.__all__ if getattr(kvreplay, name) is None] == []


def test_each_result_shows_as_a_table_in_a_notebook(root, tmp_path):
    trace, name = root / "traces" / "w600.jsonl", "<b>bold"
    (tmp_path / f"{name}.jsonl").write_bytes(trace.read_bytes())
    (tmp_path / "sweep.toml").write_text(f'traces = ["{name}.jsonl"]\n[options]\nlayout = "none"')
    run = kvreplay.run(trace, gpus=2)
    for result, cell in [
        (run, f"{run.summary.serving[1].slo_attainment:.1%}"),
        (kvreplay.curve(trace), "90% target"),
        (kvreplay.plan(trace, gpus=2, tp=1, workers=1), "limited by"),
        (kvreplay.sweep(tmp_path / "sweep.toml", workers=1), "&lt;b&gt;bold.jsonl"),
    ]:
        html = result._repr_html_()
        assert cell in html.partition("<table>")[2]
        assert name not in html
