"""An experiment whose requests come from a program, and not from a trace."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from kvreplay.errors import UsageError
from kvreplay.experiment.classes import class_name, open_classes
from kvreplay.experiment.command import worth_naming
from kvreplay.experiment.experiment import Experiment
from kvreplay.experiment.options import NEED_A_TRACE, RUN_OPTIONS
from kvreplay.experiment.resolve import resolve
from kvreplay.experiment.scenario import Scenario
from kvreplay.plugins.interfaces import Event
from kvreplay.serving.open import OpenCluster
from kvreplay.serving.spec import Watch
from kvreplay.trace.model import DEFAULT_BLOCK_SIZE, Trace
from kvreplay.trace.options import TraceOptions
from kvreplay.words.formatting import first_few, flag


def resolve_driven(keywords: Mapping[str, Any]) -> Experiment:
    """Resolve options that must give one layout, which by default is colocated."""
    experiment = resolve({**keywords, "layout": keywords.get("layout") or "colocated"})
    if given := sorted(worth_naming(experiment.options, *RUN_OPTIONS).keys() & NEED_A_TRACE):
        raise UsageError(
            f"{flag(given[0])} is for a trace, and here requests come as they are sent"
        )
    if len(experiment.layouts) != 1:
        names = first_few([layout.name for layout in experiment.layouts], 4) or "none"
        raise UsageError(f"--layout: expected one, such as colocated or 3p5d; got {names}")
    return experiment


def open_cluster(
    experiment: Experiment,
    tell: Callable[[Event], None],
    steps_window_s: tuple[float, float],
    tells_tokens: bool,
    forgets: bool,
) -> OpenCluster:
    target, size = experiment.target, experiment.load.reading.block_size or DEFAULT_BLOCK_SIZE
    spec = Scenario(experiment, size).spec(experiment.layouts[0])
    watch = Watch(target.slo, (), *steps_window_s, load_window_s=target.load_window_s)
    return OpenCluster(spec, size, watch, open_classes(target), tell, tells_tokens, forgets)


def class_number(experiment: Experiment, tags: object) -> int:
    """The index in `open_classes` of the class of a request with these tags."""
    target = experiment.target
    if not target.classes:
        return 0
    name = class_name(tags.get(target.class_by) if isinstance(tags, Mapping) else None)
    return [*target.classes, name].index(name)


def as_it_ran(experiment: Experiment, trace: Trace, is_driven: bool) -> Experiment:
    """The experiment to evaluate a finished `Simulation` by: classes with no request are cut."""
    target = experiment.target
    names = {*map(class_name, trace.tags[target.class_by].values)} if target.class_by else set()
    classes = {name: each for name, each in target.classes.items() if name in names}
    load = replace(experiment.load, reading=TraceOptions())
    return replace(
        experiment, target=replace(target, classes=classes), load=load, is_driven=is_driven
    )
