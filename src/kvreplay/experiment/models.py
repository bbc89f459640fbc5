"""Which model serves each of a trace's requests."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

from kvreplay.config.options import as_builtins, key_values
from kvreplay.cost.catalogue.lookup import is_listed
from kvreplay.cost.catalogue.names import is_variant, known_model
from kvreplay.errors import DataError, DeploymentError, KvreplayError, UsageError, errors_about
from kvreplay.experiment.command import shell_line
from kvreplay.experiment.options import ReplayOptions, ServingOptions
from kvreplay.experiment.resolve import with_classes
from kvreplay.experiment.sources import ReadSource, source_names
from kvreplay.progress import Progress, ignore_progress
from kvreplay.trace.model import Trace
from kvreplay.trace.options import MODEL_COLUMN, TraceOptions
from kvreplay.trace.read.picking import UNNAMED, model_labels
from kvreplay.trace.read.pipeline import load_trace
from kvreplay.words.formatting import first_few, flag

T = TypeVar("T")
OWN_OPTIONS = (
    *("gpu", "gpus", "tp", "ep", "pp", "dtype", "kv_dtype", "kv_pool", "max_model_len", "engine"),
    *("cost", "checkpoint", "slo_ttft", "slo_tpot", "attainment"),
)
_OF_THE_SLO = ("slo_ttft", "slo_tpot", "attainment")
_OF_ONE_MODEL = ("kv_pool", "prefill_kv_pool", "decode_kv_pool", "checkpoint")


class ModelPart(NamedTuple, Generic[T]):
    """One model's requests, and what the options come to for it."""

    name: str
    source: Any
    settings: T


class _ServedAs(NamedTuple):
    model: str
    options: dict[str, str]


def by_model(
    source: Any,
    given: Mapping[str, Any],
    known: Collection[str],
    settle: Callable[[dict[str, Any]], T],
    progress: Progress = ignore_progress,
) -> list[ModelPart[T]]:
    """Split a trace by model. `known` names the command's options; `settle` checks one model's.

    Each part's options have the `--model` and `--where` with which a command gives it alone.
    """
    mapped = _serve_as(given)
    options = {name: value for name, value in given.items() if name != "serve_as"}
    if options.get("model") is not None and not mapped:
        return [ModelPart(str(options["model"]), source, settle(options))]
    usual: T | DeploymentError
    try:  # a bad option fails before a long read, unless it may suit the trace's own model
        usual = settle(options)
    except DeploymentError as error:
        usual = error
    read = _read(source, options, progress, usual)
    logged = sorted(model_labels(read.trace).values())
    if not (isinstance(source, ReadSource) or options.get("where")):  # those may lack a model
        _check_names(logged, mapped)
    if options.get("model") is None:
        mapped = _in_fp8(logged, mapped, options.get("dtype")) | mapped
    if not (names := _names_by_model(logged, mapped, options.get("model"))):
        if isinstance(usual, DeploymentError):
            raise usual
        return [ModelPart("", read, usual)]
    if len(names) > 1 and (one := [n for n in _OF_ONE_MODEL if options.get(n) is not None]):
        raise UsageError(
            f"{flag(one[0])} is of one model, and the trace has {len(names)}; give each its own, "
            f"as in --serve-as NAME=MODEL:{flag(one[0])[2:]}=VALUE"
        )
    parts = []
    for model, own in names.items():
        chosen = options | {"model": model} | _own_options(model, own, mapped, known)
        if len(names) > 1:
            wanted = TraceOptions.take(options).wanted() | {MODEL_COLUMN: own}
            chosen["where"] = [f"{name}={v}" for name, values in wanted.items() for v in values]
        part = replace(read, models=own)
        with errors_about(model if len(names) > 1 else ""):
            parts.append(ModelPart(model, part, settle(chosen)))
    return parts


def one_model(
    source: Any,
    given: Mapping[str, Any],
    known: Collection[str],
    settle: Callable[[dict[str, Any]], T],
    progress: Progress = ignore_progress,
) -> tuple[Any, T]:
    """For a command that is about one model: the source, and what `settle` gives."""
    parts = by_model(source, given, known, settle, progress)
    if len(parts) > 1:
        raise UsageError(
            f"the trace is of {len(parts)} models ({first_few([p.name for p in parts], 5)}), "
            "and this command is for one: pick its requests with --where model=NAME, or let "
            "--model serve them all"
        )
    return parts[0].source, parts[0].settings


def gpus_named(given: Mapping[str, Any]) -> list[str]:
    """The GPUs of --serve-as and, if it names any, those of --gpu, which other models use."""
    named = [each.options["gpu"] for each in _serve_as(given).values() if "gpu" in each.options]
    usual = as_builtins(given.get("gpu") or ())
    return named and [*named, *(usual if isinstance(usual, tuple) else [usual])]


def reading_of(options: Mapping[str, Any]) -> TraceOptions:
    class_by = ServingOptions.take({"class_by": options.get("class_by")}).class_by
    return with_classes(TraceOptions.take(options), class_by)


def _read(source: Any, options: Mapping[str, Any], progress: Progress, usual: object) -> ReadSource:
    if isinstance(source, ReadSource):
        return source
    try:
        trace = load_trace(source, reading_of(options), progress)
    except KvreplayError:
        if isinstance(usual, DeploymentError):
            raise usual from None
        raise
    return ReadSource(trace, source_names(source), isinstance(source, Trace))


def _serve_as(given: Mapping[str, Any]) -> dict[str, _ServedAs]:
    """Parse --serve-as. The keys are the trace's model names, in lower case."""
    mapped = {}
    for pair in ReplayOptions.take({"serve_as": given.get("serve_as")}).serve_as:
        name, _, rest = (part.strip() for part in pair.partition("="))
        model, *options = re.split(r":(?=\s*[\w-]+\s*=)", rest, maxsplit=1)
        if not (name and model):
            raise UsageError(
                f"--serve-as: expected NAME=MODEL, such as chat=qwen3-8b, got {pair!r}"
            )
        if name.lower() in mapped:
            raise UsageError(f"--serve-as: {name} is given twice")
        own = key_values("".join(options), "--serve-as", OWN_OPTIONS, keeps_case=True)
        mapped[name.lower()] = _ServedAs(_listed(model.strip()), own)
    return mapped


def _listed(model: Any) -> str:
    """A name of the catalogue in its own spelling. A path or a hub name stays as it is."""
    model = str(as_builtins(model))
    return (is_listed(model) and known_model(model)) or model


def _check_names(names: list[str], mapped: Mapping[str, _ServedAs]) -> None:
    if unused := sorted(mapped.keys() - map(str.lower, names)):
        has = first_few([*map(repr, names)], 10)
        raise DataError(f"--serve-as: no request names {unused[0]!r}; they name {has}")


def _in_fp8(
    logged: list[str], mapped: Mapping[str, _ServedAs], dtype: object
) -> dict[str, _ServedAs]:
    """Map names that end in -fp8 to their base model, unless that is served with other weights."""
    names = [name.lower() for name in logged if name != UNNAMED]
    taken = {None, *map(known_model, names), *(each.model for each in mapped.values())}
    bases = {n: known_model(n.removesuffix("-fp8")) for n in names if n.endswith("-fp8")}
    options = {"dtype": "fp8"} if dtype is None else {}
    return {n: _ServedAs(str(base), options) for n, base in bases.items() if base not in taken}


def _names_by_model(
    logged: list[str], mapped: Mapping[str, _ServedAs], fallback: Any
) -> dict[str, list[str]]:
    """For each model, in order, the trace's names that it serves. Empty if none is known."""
    if logged == [UNNAMED] and not mapped:
        return {}
    names: dict[str | None, list[str]] = {}
    for name in logged:
        model = mapped[name.lower()].model if name.lower() in mapped else known_model(name)
        names.setdefault(model or (fallback and _listed(fallback)), []).append(name)
    unknown = names.pop(None, [])
    if unknown == [UNNAMED] and len(names) == 1:
        return {model: [*own, UNNAMED] for model, own in names.items() if model}
    if unknown and (names or mapped or any(map(is_variant, unknown))):
        raise DataError(
            f"the trace names models that are not known: {first_few([*map(repr, unknown)], 8)}. "
            f"Say what serves each, as in --serve-as {shell_line([unknown[0] + '=MODEL'])}, or "
            "give --model alone to serve every request by one"
        )
    return dict(sorted((model, own) for model, own in names.items() if model))


def _own_options(
    model: str, names: list[str], mapped: Mapping[str, _ServedAs], known: Collection[str]
) -> dict[str, str]:
    """The options that --serve-as gives this model, if the command has them."""
    options: dict[str, str] = {}
    for each in (serving for serving in mapped.values() if serving.model == model):
        for key, value in each.options.items():
            if options.setdefault(key, value) != value:
                raise UsageError(f"--serve-as gives {model} two values of {flag(key)}")
    # An application's SLO is its own, and must not be put on the others that its model serves.
    stated = {name: mapped[name.lower()].options for name in names if name.lower() in mapped}
    for key in (key for key in _OF_THE_SLO if key in options):
        lacking = [name for name in names if key not in stated.get(name, ()) and name != UNNAMED]
        if lacking and not any(known_model(name) for name in stated if key in stated[name]):
            raise UsageError(
                f"--serve-as gives {flag(key)} to some of the requests for {model}, and not to "
                f"those that name {lacking[0]!r}. Give it to them too, or use --class-by model"
            )
    return {key: value for key, value in options.items() if key in known}
