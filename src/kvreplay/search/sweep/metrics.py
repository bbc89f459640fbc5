"""Columns that a user's functions add to a sweep."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from inspect import signature
from typing import Any, NamedTuple

from kvreplay.errors import UsageError
from kvreplay.evaluate.run import Evaluation
from kvreplay.plugins.answers import failure, number
from kvreplay.plugins.loading import Plugin, load
from kvreplay.search.sweep.summary import SweepRow

_MADE = "^class_|_(low|high|option)$"  # the names of columns that a table makes of others


class Metrics(NamedTuple):
    functions: tuple[Plugin[Any], ...]  # each named for its column
    as_result: Callable[[Evaluation], object]  # what they are shown

    @classmethod
    def of(
        cls,
        given: Mapping[str, Any],
        axes: Collection[str],
        as_result: Callable[[Evaluation], object],
    ) -> "Metrics":
        functions = []
        for name, each in given.items():
            is_taken = name in {*SweepRow.__struct_fields__, *axes} or re.search(_MADE, str(name))
            if is_taken or not str(name).isidentifier():
                raise UsageError(f"metrics: expected a word that no column has, got {name!r}")
            function: Any = load(each, "metric") if isinstance(each, str) else each
            try:
                signature(function).bind("result", "layout")
            except (TypeError, ValueError):
                raise UsageError(
                    f"metrics: expected {name} to be a function of a result and a layout's name"
                ) from None
            functions.append(Plugin[Any](name, function))
        return cls(tuple(functions), as_result)

    def measure(self, found: Evaluation, layouts: list[str | None]) -> list[dict[str, Any]]:
        result = self.as_result(found) if self.functions else None
        return [{f.name: _value(f, result, each) for f in self.functions} for each in layouts]


def _value(metric: Plugin[Any], result: object, layout: str | None) -> float | None:
    name = f"the metric {metric.name}"
    try:
        answer = metric.source(result, layout)
    except Exception as error:
        raise failure(name, f"the layout {layout}", error) from error
    if answer is None or (isinstance(answer, float) and not math.isfinite(answer)):
        return None
    return number(name, f"the layout {layout}", answer)
