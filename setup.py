"""Compiles the hot modules with mypyc: all of them, or none where there is no C compiler."""

import os
import sys
import tempfile
from pathlib import Path

from setuptools import Distribution, Extension, setup
from setuptools.errors import BaseError, CCompilerError

MARKER = "# Compiled by mypyc."

# Fused multiply-adds would round unlike Python.
EXACT = ["-ffp-contract=off"]
# GCC would spend 14 s checking the indentation of the one long C file that mypyc writes.
UNCHECKED = ["-Wno-misleading-indentation"]
# mypyc's error paths make small functions seem too large for GCC to inline.
INLINING = ["-finline-limit=400", "--param=inline-unit-growth=100"]
# GCC inlines across the whole file, then makes its code on all cores. Clang, which would use one
# core anyway, refuses the second flag.
ALL_CORES = ["-flto=auto", "-flto-partition=balanced"]


def build_error(folder: Path, flags: list[str]) -> str | None:
    """Why an empty extension does not compile and link with these flags, if it does not."""
    source = folder / "trial.c"
    source.write_text("#include <Python.h>\nPyMODINIT_FUNC PyInit_trial(void) { return NULL; }\n")
    empty = Extension("trial", [str(source)], extra_compile_args=flags, extra_link_args=flags)
    trial = Distribution({"ext_modules": [empty]})
    command = trial.get_command_obj("build_ext")
    command.build_lib = command.build_temp = tempfile.mkdtemp(dir=folder)
    try:
        trial.run_command("build_ext")
    except (BaseError, CCompilerError) as error:
        return str(error)
    # A linker that cannot read GCC's link-time objects, such as lld, drops them without a word.
    built = Path(command.get_ext_fullpath("trial")).read_bytes()
    return None if b"PyInit_trial" in built else "the linker leaves the code out"


def extensions(folder: Path) -> list[Extension]:
    # An editable install stays interpreted, or stale binaries would shadow the edited source.
    if "bdist_wheel" not in sys.argv or os.environ.get("KVREPLAY_INTERPRETED") == "1":
        return []
    if (error := build_error(folder, [])) is not None:
        print(f"kvreplay will run interpreted: {error}", file=sys.stderr)
        return []
    from mypyc.build import mypycify

    sources = sorted(Path("src").rglob("*.py"))
    hot = [str(path) for path in sources if MARKER in path.read_text("utf-8").splitlines()]
    flags = ["--config-file=", "--follow-imports=skip", "--ignore-missing-imports"]
    compiled = mypycify(
        [*flags, f"--cache-dir={folder / 'mypy'}", *hot],
        group_name="kvreplay.native",
        target_dir=str(folder / "c"),
        opt_level="2",
        debug_level="0",
    )
    if sys.platform != "win32":
        native = compiled[0]  # The others only import it, one for each module.
        tuning = EXACT + UNCHECKED + INLINING
        if build_error(folder, ALL_CORES) is None:
            tuning += ALL_CORES
            # Now it is the link that optimises.
            native.extra_link_args = ["-O2", *tuning]
        # A new list, since mypyc gives every extension the same one.
        native.extra_compile_args = native.extra_compile_args + tuning
    return compiled


# A fresh folder each time, so that a wheel never picks up the output of an earlier build.
with tempfile.TemporaryDirectory() as fresh:
    build = {"build_base": fresh, "parallel": os.cpu_count()}
    setup(ext_modules=extensions(Path(fresh)), options={"build": build})
