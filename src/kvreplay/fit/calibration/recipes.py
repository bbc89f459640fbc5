"""What public sources ran with, where their published rows do not say."""

from functools import cache
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from kvreplay.fit.calibration.measurement import Measurement

_SPARE_TOKENS = 1500  # of a step, in aiconfigurator's benchmark rules


class _Recipe(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    where: dict[str, str]
    fills: dict[str, Any]
    least_concurrency: int = 0


def as_run(row: Measurement) -> Measurement:
    """The row, with the blanks filled that its source's recipes can fill."""
    for recipe in _recipes():
        is_its_own = all(getattr(row, name) == value for name, value in recipe.where.items())
        if is_its_own and (row.concurrency or 0) >= recipe.least_concurrency:
            row = replace(row, **{k: v for k, v in recipe.fills.items() if getattr(row, k) is None})
    if (row.source, row.layout, row.known_engine) == ("aic_nvidia", "colocated", "trtllm"):
        # By default TensorRT-LLM does not chunk prefills, so it uses only room for whole prompts.
        prompt = round(row.isl)
        tokens = prompt + _SPARE_TOKENS // prompt * prompt + (row.concurrency or 0)
        row = replace(row, max_batch_tokens=row.max_batch_tokens or tokens)
    return row


@cache
def _recipes() -> list[_Recipe]:
    text = Path(__file__).with_suffix(".toml").read_bytes()
    return msgspec.toml.decode(text, type=dict[str, list[_Recipe]])["recipe"]
