import re
import runpy
import subprocess
import sys
import typing
from collections.abc import Sequence

import kvreplay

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


def test_the_keywords_are_those_of_the_options(root):
    generator = runpy.run_path(str(root / "schemas" / "generate.py"))
    written = generator["KEYWORDS_FILE"].read_text("utf-8")
    assert written == generator["keywords_source"](), "run `make schemas`"


def test_a_keyword_has_its_options_type_and_a_list_where_the_flag_repeats():
    run, plan = map(typing.get_type_hints, (kvreplay.RunKeywords, kvreplay.PlanKeywords))
    assert (run["tp"], run["decode_tp"], run["slo_ttft"]) == (
        int | None,
        int | None,
        str | float | None,
    )
    assert plan["tp"] == plan["decode_tp"] == int | Sequence[int] | None
    assert ("fail" in run, "fail" in plan, "class" in run) == (True, False, False)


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
