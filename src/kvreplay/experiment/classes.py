"""Which class each request of a trace is in."""

import json

import numpy as np

from kvreplay.config.slo import ServiceClass
from kvreplay.errors import UsageError, unknown_name
from kvreplay.experiment.target import Target
from kvreplay.serving.spec import Classes
from kvreplay.trace.model import Trace

MOST_CLASSES = 1000
UNNAMED = "none"  # the class of the requests that have no value


def classes_of(trace: Trace, target: Target) -> Classes | None:
    """The classes, sorted by name. One that `--class` omits has the run's SLO and priority 0."""
    if target.class_by is None:
        return None
    tag, given = trace.tags[target.class_by], target.classes
    unnamed = f"({UNNAMED})" if UNNAMED in tag.values else UNNAMED
    labels = [unnamed if value is None else _label(value) for value in tag.values]
    if tag.kind is float:  # so that 2 names 2.0
        given = {
            f"{name}.0" if f"{name}.0" in labels else name: each for name, each in given.items()
        }
    if unknown := given.keys() - set(labels):
        raise unknown_name(f"value of {target.class_by} in --class", min(unknown), labels[:100])
    names = sorted({labels[code] for code in np.unique(tag.codes).tolist()})
    if len(names) > MOST_CLASSES:
        raise UsageError(
            f"--class-by {target.class_by}: it has {len(names):,} values, and the most is "
            f"{MOST_CLASSES:,}; --keep carries a column to the results without making classes"
        )
    number = {name: place for place, name in enumerate(names)}
    own = [given.get(name, ServiceClass(target.slo)) for name in names]
    return Classes(
        of_request=np.array([number.get(label, 0) for label in labels])[tag.codes],
        names=tuple(names),
        slos=tuple(each.slo for each in own),
        priorities=tuple(each.priority for each in own),
    )


def open_classes(target: Target) -> Classes | None:
    """The classes of a `Simulation`: each that `--class` names, then one for all other requests."""
    if not target.classes:
        return None
    own = [*target.classes.values(), ServiceClass(target.slo)]
    slos, priorities = zip(*own, strict=True)
    return Classes(np.empty(0, dtype=np.int64), (*target.classes, ""), slos, priorities)


def class_name(value: object) -> str:
    return UNNAMED if value is None else _label(value)


def _label(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
