import ast
import re
import subprocess
import sys
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2] / "src" / "kvreplay"
# Each imports only from those before it.
LAYERS = [
    *("version", "errors", "progress", "arrays", "words", "config", "files", "plugins", "cache"),
    *("tables", "trace", "engines", "cost", "record", "serving", "experiment", "probe"),
    *("executors", "roofline", "evaluate", "launch", "search", "fit", "report", "library"),
    *("live", "cli"),
]
# Each stage of reading imports only from those before it.
READING = ["sources", "containers", "detection", "reader", "clock", "block_size", "pipeline"]


def modules(folder=""):
    for path in sorted((SOURCE / folder).rglob("*.py")):
        yield ".".join(path.relative_to(SOURCE).with_suffix("").parts), path.read_text("utf-8")


def imports(text):
    return set(re.findall(r"from kvreplay\.([\w.]+) import", text))


def test_no_layer_imports_one_above_it():
    for name, text in modules():
        if not name.startswith("__"):
            place = LAYERS.index(name.split(".")[0])
            above = [o for o in imports(text) if LAYERS.index(o.split(".")[0]) > place]
            assert above == [], name


def test_no_module_imports_itself_through_others():
    graph = {name: imports(text) for name, text in modules()}
    assert set(graph) <= set(TopologicalSorter(graph).static_order())


def test_a_trace_is_read_in_one_direction():
    for place, stage in enumerate(READING):
        later = tuple(f"trace.read.{other}" for other in READING[place + 1 :])
        for name, text in modules("trace/read"):
            if name.startswith(f"trace.read.{stage}"):
                assert not [other for other in imports(text) if other.startswith(later)], name
    for name, text in modules("trace/tree"):
        assert not [other for other in imports(text) if other.startswith("trace.read")], name


def test_reports_run_no_analysis_and_read_nothing_private():
    runners = (
        r"\b(run_with|curve_with|plan_with|sweep_with|simulate|Scenario|lru_curve|Settings\.take)\("
    )
    for name, text in modules("report"):
        assert not re.search(runners, text), name
        assert not re.findall(r"(?<!self)\._(?!replace|asdict|fields|_)\w+", text), name


def test_only_the_scenario_describes_a_cluster():
    builds = [
        name for name, text in modules() if re.search(r"(?<!class )(Cluster|Replica)Spec\(", text)
    ]
    assert builds == ["experiment.replica", "experiment.scenario"]


def test_no_two_classes_share_a_name():
    nodes = (node for _, text in modules() for node in ast.walk(ast.parse(text)))
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_help_loads_nothing_heavy():
    program = "import sys, kvreplay.cli.app as app; app.build_app([]); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert not loaded & {"numpy", "polars", "pyarrow", "altair", "cloudpickle"}
