"""The weights that the servers are to load."""

import os
from functools import cache

import msgspec

from kvreplay.cost.catalogue.lookup import is_listed
from kvreplay.cost.catalogue.names import checkpoint_fields
from kvreplay.cost.deployment import Deployment
from kvreplay.errors import UsageError


class Checkpoint(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str  # on the hub, or a folder
    tool_parsers: dict[str, str] = {}  # by engine, and Dynamo's
    has_own_code: bool = False  # which the engine must be told to trust
    is_local: bool = False
    quantizes: bool = False  # to FP8, as it loads


@cache
def listed_checkpoints() -> dict[str, Checkpoint]:
    return msgspec.convert(checkpoint_fields(), dict[str, Checkpoint])


def checkpoint_of(deployment: Deployment, given: str | None) -> Checkpoint:
    """`given` is `--checkpoint`. Only a checkpoint of the catalogue is trusted to run its code."""
    model, listed = deployment.options.model, listed_checkpoints()
    known = listed.get(deployment.model.name) if is_listed(model) else None
    known = known or next((each for each in listed.values() if each.name == model), None)
    if given:
        return Checkpoint(_as_argument(given), known.tool_parsers if known else {})
    folder = os.path.expanduser(model)
    if os.path.basename(folder) in ("config.json", "params.json"):
        folder = os.path.dirname(os.path.abspath(folder))
    if known is None and os.path.isdir(folder):
        known = Checkpoint(os.path.abspath(folder), is_local=True)
    elif known is None and "/" in model and not os.path.exists(folder):
        known = Checkpoint(_as_argument(model))
    if known is None:
        raise UsageError(f"--emit needs --checkpoint: {model} does not say where its weights are")
    if (dtype := deployment.dtype) == deployment.checkpoint_dtype:
        return known
    if dtype == "fp8" and deployment.checkpoint_dtype in ("bf16", "fp16"):
        return msgspec.structs.replace(known, quantizes=True)
    raise UsageError(f"--emit needs --checkpoint: {known.name} does not have {dtype} weights")


def _as_argument(name: str) -> str:
    return os.path.abspath(name) if name.startswith("-") else name
