"""The files that the fits write in this checkout."""

import re
from pathlib import Path

import msgspec

from kvreplay.cost.calibration import Calibration
from kvreplay.cost.profile import Overheads
from kvreplay.engines.rules import ENGINES
from kvreplay.files.outputs import write_whole

ROOT = Path(__file__).resolve().parents[1]
CALIBRATION = ROOT / "src/kvreplay/cost/calibration.json"
FOLDS = ROOT / "calibration/folds.json"
VLLM_GRAPH_TOKENS = 512  # its largest captured size, by default


def save_errors(key, errors):
    stored = msgspec.json.decode(CALIBRATION.read_bytes(), type=Calibration)
    save(msgspec.structs.replace(stored, errors=stored.errors | {key: errors}))


def save(calibration):
    _write(CALIBRATION, calibration, "compute")


def with_values(calibration, values):
    """`values` are fields of the engine or the calibration, or as in `sglang_launch`."""
    engine = {k: v for k, v in values.items() if k in Overheads.__struct_fields__}
    own = {k: v for k, v in values.items() if k in Calibration.__struct_fields__}
    for kind in ("latency", "launch"):
        own[f"engine_{kind}"] = {
            e: values[f"{e}_{kind}"] for e in ENGINES if f"{e}_{kind}" in values
        }
    overheads = Overheads(graph_tokens=VLLM_GRAPH_TOKENS, schedules_ahead=True, **engine)
    return msgspec.structs.replace(calibration, engine=overheads, **own)


def values_of(calibration):
    """Among others, those that `with_values` takes."""
    values = msgspec.structs.asdict(calibration) | msgspec.structs.asdict(calibration.engine)
    for kind in ("latency", "launch"):
        values |= {f"{engine}_{kind}": v for engine, v in values[f"engine_{kind}"].items()}
    return values


def save_folds(folds):
    _write(FOLDS, folds, "compute_scale")


def load_folds():
    """The values as fitted without each model, and without each GPU."""
    return msgspec.json.decode(FOLDS.read_bytes(), type=dict[str, dict[str, dict[str, float]]])


def _write(path, value, first_key):
    """Each object that starts with `first_key` takes one line."""
    text = msgspec.json.format(msgspec.json.encode(value), indent=1).decode()
    record = re.compile(rf'\{{\s+"{first_key}"[^}}]*\}}')
    write_whole(path, record.sub(lambda match: " ".join(match[0].split()), text) + "\n")
