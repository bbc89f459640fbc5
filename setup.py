"""Compiles the hot modules with mypyc: all of them, or none where there is no C compiler."""

import os
import sys
import tempfile
from pathlib import Path

from setuptools import Distribution, Extension, setup
from setuptools.errors import BaseError, CCompilerError

MARKER = "# Compiled by mypyc."


def compiler_works(folder: Path) -> bool:
    source = folder / "trial.c"
    source.write_text("#include <Python.h>\nPyMODINIT_FUNC PyInit_trial(void) { return NULL; }\n")
    trial = Distribution({"ext_modules": [Extension("trial", [str(source)])]})
    command = trial.get_command_obj("build_ext")
    command.build_lib = command.build_temp = str(folder / "trial")
    try:
        trial.run_command("build_ext")
    except (BaseError, CCompilerError) as error:
        print(f"kvreplay will run interpreted: {error}", file=sys.stderr)
        return False
    return True


def extensions(folder: Path) -> list[Extension]:
    # An editable install stays interpreted, or stale binaries would shadow the edited source.
    if "bdist_wheel" not in sys.argv or os.environ.get("KVREPLAY_INTERPRETED") == "1":
        return []
    if not compiler_works(folder):
        return []
    from mypyc.build import mypycify

    sources = sorted(Path("src").rglob("*.py"))
    hot = [str(path) for path in sources if MARKER in path.read_text("utf-8").splitlines()]
    flags = ["--config-file=", "--follow-imports=skip", "--ignore-missing-imports"]
    compiled = mypycify(
        [*flags, f"--cache-dir={folder / 'mypy'}", *hot],
        group_name="kvreplay.native",
        target_dir=str(folder / "c"),
        debug_level="0",
    )
    if sys.platform != "win32":
        for extension in compiled:
            # Hidden functions can be inlined. Fused multiply-adds would round unlike Python.
            extension.extra_compile_args += ["-fvisibility=hidden", "-ffp-contract=off"]
            # mypyc's error paths make small functions seem too large for GCC to inline.
            extension.extra_compile_args += ["-finline-limit=400", "--param=inline-unit-growth=100"]
    return compiled


# A fresh folder each time, so that a wheel never picks up the output of an earlier build.
with tempfile.TemporaryDirectory() as fresh:
    setup(ext_modules=extensions(Path(fresh)), options={"build": {"build_base": fresh}})
