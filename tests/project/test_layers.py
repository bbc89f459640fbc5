import re
import subprocess
import sys

MAY_IMPORT = {
    "trace": set(),
    "cache": set(),
    "cost": set(),
    "serving": {"cache", "cost"},
    "probe": {"cost"},
    "analysis": {"trace", "cache", "cost", "serving", "probe"},
    "report": {"trace", "cache", "cost", "serving", "probe", "analysis"},
}


def test_no_layer_imports_one_above_it(root):
    for layer, allowed in MAY_IMPORT.items():
        for path in (root / "src" / "kvreplay" / layer).rglob("*.py"):
            imported = set(re.findall(r"from kvreplay\.(\w+)", path.read_text("utf-8")))
            assert imported & {*MAY_IMPORT, "cli"} <= allowed | {layer}, path


def test_help_loads_nothing_heavy():
    program = "import sys, kvreplay.cli.app as app; app.build_app([]); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert not loaded & {"numpy", "polars", "pyarrow", "altair"}
