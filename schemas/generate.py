"""Writes what follows from the source's structs: the JSON Schemas, and the library's keywords."""

import json
from keyword import iskeyword
from pathlib import Path
from typing import Annotated, get_args, get_origin

import msgspec

from kvreplay.config.options import ALIASES, declared, field_of
from kvreplay.cost.catalogue.gpu import Gpu
from kvreplay.cost.catalogue.model_file import ModelFile
from kvreplay.cost.options import HardwareOptions
from kvreplay.cost.profile import Profile
from kvreplay.evaluate.summary import Summary
from kvreplay.executors.options import ExecutorOptions
from kvreplay.experiment.options import CHANGE_THE_FLEET, RUN_OPTIONS
from kvreplay.files.outputs import write_whole
from kvreplay.fit.compare.summary import CompareSummary
from kvreplay.probe.result import Probe
from kvreplay.search.curve.options import CURVE_OPTIONS
from kvreplay.search.curve.summary import CurveSummary
from kvreplay.search.diff.summary import DiffSummary
from kvreplay.search.frontier.options import FrontierOptions
from kvreplay.search.frontier.summary import FrontierSummary
from kvreplay.search.plan.options import SPACE_OPTIONS, PlanOptions
from kvreplay.search.plan.summary import PlanSummary
from kvreplay.search.sweep.file import PlanSweepFile, SweepFile
from kvreplay.search.sweep.summary import SweepSummary
from kvreplay.trace.options import TraceOptions
from kvreplay.trace.tools.write import TraceRow

STRUCTS = {
    "trace-row": TraceRow,
    "model": ModelFile,
    "gpu": Gpu,
    "profile": Profile,
    "sweep": SweepFile,
    "plan-sweep": PlanSweepFile,
    "probe": Probe,
    "summary": Summary,
    "compare-summary": CompareSummary,
    "curve-summary": CurveSummary,
    "diff-summary": DiffSummary,
    "frontier-summary": FrontierSummary,
    "plan-summary": PlanSummary,
    "sweep-summary": SweepSummary,
}

KEYWORDS_FILE = Path(__file__).parents[1] / "src/kvreplay/library/keywords.py"
KEYWORDS = {
    "Trace": [TraceOptions],
    "Run": RUN_OPTIONS,
    "Curve": CURVE_OPTIONS,
    "Plan": [PlanOptions, *SPACE_OPTIONS],
    "Frontier": [FrontierOptions, *SPACE_OPTIONS],
    "Sweep": [ExecutorOptions],
    "Step": [HardwareOptions],
}
KEYWORDS_HEAD = '''\
"""The keywords of the library's functions, so that editors complete them and mypy checks them.

`make schemas` writes this file from the options. None always means the default. A base class is
named for the initials of those that share its keywords.
"""

import os
from collections.abc import Mapping, Sequence
from typing import TypeAlias, TypedDict, TypeVar

from kvreplay.plugins.interfaces import CostModel, EvictionPolicy, QueueOrder, Router
from kvreplay.plugins.scheduling import Scheduler

T = TypeVar("T")
Many: TypeAlias = T | Sequence[T]
PathLike: TypeAlias = str | os.PathLike[str]
PolicyChoice: TypeAlias = str | EvictionPolicy | type[EvictionPolicy]
Cache: TypeAlias = PolicyChoice | tuple[PolicyChoice, str]  # the second is a size
RouterChoice: TypeAlias = str | Router | type[Router]
'''


def plain_types(hint) -> list[str]:
    if get_origin(hint) is Annotated or get_origin(hint) is tuple:
        return plain_types(get_args(hint)[0])
    if get_args(hint):
        return [name for member in get_args(hint) for name in plain_types(member)]
    return [] if hint is type(None) else [hint.__name__]


def keyword_type(field) -> str:
    about = declared(field)
    one = about["keyword"] or " | ".join(plain_types(about["type"]))
    if one.startswith("Mapping"):  # it stands for all of a flag's NAME=VALUE pairs
        return f"Many[str] | {one} | None"
    if one == "object":
        return one
    return f"Many[{one}] | None" if isinstance(field.default, tuple) else f"{one} | None"


def keywords_source() -> str:
    """Keywords that the same functions take have a base class, named for their initials."""
    takers: dict[str, list[str]] = {}
    for name, groups in KEYWORDS.items():
        fields = field_of(groups)
        fields |= {a: fields[o] for a, o in ALIASES.items() if o in fields and not iskeyword(a)}
        for option, field in fields.items():
            if option not in CHANGE_THE_FLEET or name == "Run":
                takers.setdefault(f"    {option}: {keyword_type(field)}\n", []).append(name)
    shared: dict[tuple[str, ...], str] = {}
    for line, names in takers.items():
        shared[tuple(names)] = shared.get(tuple(names), "") + line
    bases = {names: "_" + "".join(n[0] for n in names) for names in shared if len(names) > 1}
    classes = [(base, "TypedDict", shared[names]) for names, base in bases.items()]
    for name in KEYWORDS:
        parents = ", ".join(base for names, base in bases.items() if name in names)
        classes.append((f"{name}Keywords", parents, shared.get((name,), "    pass\n")))
    return KEYWORDS_HEAD + "".join(
        f"\n\nclass {n}({of}, total=False):\n{body}" for n, of, body in classes
    )


def schema_of(struct: type) -> dict:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.loads(msgspec.json.encode(dialect | msgspec.json.schema(struct)))


if __name__ == "__main__":
    for name, struct in STRUCTS.items():
        text = json.dumps(schema_of(struct), indent=2, ensure_ascii=False) + "\n"
        write_whole(Path(__file__).with_name(f"{name}.schema.json"), text)
    write_whole(KEYWORDS_FILE, keywords_source())
