"""Writes the JSON Schemas beside this file, from the structs that read and write each format."""

import json
from pathlib import Path

import msgspec

from kvreplay.cost.catalogue.gpu import Gpu
from kvreplay.cost.catalogue.model_file import ModelFile
from kvreplay.cost.profile import Profile
from kvreplay.evaluate.summary import Summary
from kvreplay.files.outputs import write_whole
from kvreplay.fit.compare.summary import CompareSummary
from kvreplay.probe.result import Probe
from kvreplay.search.curve.summary import CurveSummary
from kvreplay.search.frontier.summary import FrontierSummary
from kvreplay.search.plan.summary import PlanSummary
from kvreplay.search.sweep.file import SweepFile
from kvreplay.search.sweep.summary import SweepSummary
from kvreplay.trace.tools.write import TraceRow

STRUCTS = {
    "trace-row": TraceRow,
    "model": ModelFile,
    "gpu": Gpu,
    "profile": Profile,
    "sweep": SweepFile,
    "probe": Probe,
    "summary": Summary,
    "compare-summary": CompareSummary,
    "curve-summary": CurveSummary,
    "frontier-summary": FrontierSummary,
    "plan-summary": PlanSummary,
    "sweep-summary": SweepSummary,
}


def schema_of(struct: type) -> dict:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.loads(msgspec.json.encode(dialect | msgspec.json.schema(struct)))


if __name__ == "__main__":
    for name, struct in STRUCTS.items():
        text = json.dumps(schema_of(struct), indent=2, ensure_ascii=False) + "\n"
        write_whole(Path(__file__).with_name(f"{name}.schema.json"), text)
