"""A sweep file as points, all checked before any runs."""

import glob
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from kvreplay.config.options import known_options, option_names
from kvreplay.errors import (
    DataError,
    DeploymentError,
    KvreplayError,
    MismatchError,
    UsageError,
    unknown_name,
)
from kvreplay.evaluate.run import Evaluation
from kvreplay.experiment.experiment import Experiment
from kvreplay.experiment.models import ModelPart, by_model, gpus_named
from kvreplay.experiment.options import RUN_OPTIONS
from kvreplay.experiment.pools import Catalogue
from kvreplay.experiment.resolve import resolve
from kvreplay.experiment.sources import ReadSource
from kvreplay.search.plan.options import PLAN_OPTIONS, PlanOptions
from kvreplay.search.plan.settings import SpaceSettings, plan_settings
from kvreplay.search.sweep.file import TRACES, Command, Study
from kvreplay.search.sweep.metrics import Metrics
from kvreplay.search.sweep.store import code_digests
from kvreplay.trace.read.sources import list_files

MOST_POINTS = 100_000
_GROUPS = {"run": RUN_OPTIONS, "plan": PLAN_OPTIONS}


Settled: TypeAlias = Experiment | tuple[SpaceSettings, PlanOptions]


class Setup(NamedTuple):
    """One combination of the grid's values."""

    values: dict[str, Any]
    options: dict[str, Any]  # with the fixed ones
    settled: Settled | KvreplayError  # for a trace that names no model; or why it cannot run
    code: tuple[str, ...] = ()  # digests


class Source(NamedTuple):
    name: str
    trace: Any  # paths, or whatever else `run` takes


@dataclass(frozen=True)
class SweepGrid:
    """Point `t * len(setups) + s` is source t with setup s."""

    sources: list[Source]
    fixed: dict[str, Any]
    axes: dict[str, list[Any]]
    setups: list[Setup]
    seeds: int
    baseline: dict[str, Any]  # empty where points are not compared
    metrics: Metrics
    command: Command
    catalogue: Catalogue

    def parts(self, setup: Setup, source: ReadSource) -> list[ModelPart[Settled]]:
        def settle(options: dict[str, Any]) -> Settled:
            trace_names_model = setup.options.get("model") is None or setup.options.get("serve_as")
            if options.get("model") is not None and trace_names_model:
                return _settled(self.command, options, self.catalogue, setup.options)
            if isinstance(setup.settled, KvreplayError):
                raise setup.settled
            return setup.settled

        return by_model(source, setup.options, option_names(*_GROUPS[self.command]), settle)

    def __len__(self) -> int:
        return len(self.sources) * len(self.setups)

    def baseline_of(self, point: int) -> int:
        source, setup = divmod(point, len(self.setups))
        values = self.setups[setup].values | self.baseline
        number = source
        for name, listed in self.axes.items():
            number = number * len(listed) + listed.index(values[name])
        return number


def grid_of(study: Study, as_result: Callable[[Evaluation], object]) -> SweepGrid:
    count = len(study.traces) * math.prod(map(len, study.axes.values()))
    if count * study.seeds > MOST_POINTS:
        each = f" of {study.seeds:,} seeds" if study.seeds > 1 else ""
        raise DataError(
            f"{study.name}: the grid has {count:,} points{each}, and the most is {MOST_POINTS:,}"
        )
    try:
        sources = [_source(study, names) for names in study.traces]
        metrics, baseline = Metrics.of(study.metrics, study.axes, as_result), _baseline(study)
        catalogue = Catalogue(partial(_file_path, folder=study.folder.absolute()))
        setups = list(_setups(study, metrics, catalogue))
    except KvreplayError as error:
        raise DataError(f"{study.name}: {error}") from error
    _check_every_value_can_run(study.name, study.axes, setups)
    return SweepGrid(
        sources,
        study.fixed,
        study.axes,
        setups,
        study.seeds,
        baseline,
        metrics,
        study.command,
        catalogue,
    )


def _baseline(study: Study) -> dict[str, Any]:
    """The checked baseline. With several seeds, its default is the first value of every axis."""
    for name, value in study.baseline.items():
        if name not in study.axes:
            raise unknown_name("axis of the baseline", name, study.axes)
        if value not in study.axes[name]:
            raise UsageError(f"the baseline's {label({name: value})} is not in {study.axes[name]}")
    first = {name: values[0] for name, values in study.axes.items() if len(values) > 1}
    return study.baseline or (first if study.seeds > 1 else {})


def _source(study: Study, names: list[str]) -> Source:
    name = " ".join(names)
    if (TRACES, name) in study.objects:
        return Source(name, study.objects[TRACES, name])
    paths = [_trace_path(each, study.folder) for each in names]
    list_files(paths)
    return Source(name, paths)


def label(values: dict[str, Any]) -> str:
    return ", ".join(f"{name} = {value!r}" for name, value in values.items())


def _settled(
    command: str, options: dict[str, Any], catalogue: Catalogue, given: dict[str, Any]
) -> Settled:
    if command == "run":
        return resolve(options, catalogue)
    # Each point has one worker.
    return plan_settings(options | {"workers": 1}, catalogue, gpus_named(given))


def common_experiment(settled: Settled) -> Experiment:
    return settled if isinstance(settled, Experiment) else settled[0].base.experiment


def _setups(study: Study, metrics: Metrics, catalogue: Catalogue) -> Iterator[Setup]:
    for combination in product(*study.axes.values()):
        values = dict(zip(study.axes, combination, strict=True))
        given = {n: study.objects.get((n, str(v)), v) for n, v in (study.fixed | values).items()}
        if isinstance(given.get("tokenizer"), str):
            given["tokenizer"] = catalogue.locate(given["tokenizer"])
        try:
            given = known_options(given, *_GROUPS[study.command])
            settled = _settled(study.command, given | {"serve_as": None}, catalogue, given)
        except (UsageError, DeploymentError) as error:
            yield Setup(values, given, error)
            continue
        if isinstance(settled, Experiment) and len(settled.caches) > 1:
            raise DataError(
                f"a point has one cache, and cache = {given['cache']!r} gives it several; "
                "to compare them, write that line under [grid]"
            )
        code = code_digests(common_experiment(settled), metrics.functions)
        yield Setup(values, given, settled, code)


def _check_every_value_can_run(path: str, axes: dict[str, list[Any]], setups: list[Setup]) -> None:
    """A value that is wrong in every combination is a mistake. One bad pair is a failed point."""
    good = [setup.values for setup in setups if not _is_mistake(setup.settled)]
    if not good:
        raise DataError(f"{path}: {setups[0].settled}")
    for name, values in axes.items():
        for value in values:
            if all(other[name] != value for other in good):
                alike = good[0] | {name: value}
                error = next(setup.settled for setup in setups if setup.values == alike)
                raise DataError(f"{path}: [grid] {label({name: value})}: {error}")


def _is_mistake(found: object) -> bool:
    return isinstance(found, UsageError) and not isinstance(found, MismatchError)


def _trace_path(given: str, folder: Path) -> str:
    given = os.path.expanduser(given)
    beside = os.path.join(folder, given)
    if os.path.lexists(beside) or not glob.has_magic(given):
        return beside
    return os.path.join(glob.escape(os.fspath(folder)), given)


def _file_path(given: str, folder: Path) -> str:
    """A path starts at the sweep file's folder, and a name stays a name."""
    beside = os.path.abspath(os.path.join(folder, os.path.expanduser(given)))
    is_path = given.startswith((".", "~")) or given.lower().endswith((".toml", ".json"))
    # A folder beside the file may well be named after a model or a GPU, as --out often is.
    holds_one = any(os.path.isfile(f"{beside}/{n}.json") for n in ("config", "tokenizer"))
    return beside if is_path or holds_one or os.path.isfile(beside) else given
