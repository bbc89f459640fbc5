"""Checks what plug-ins answer, and blames them by name."""

import math
import traceback
from numbers import Real
from operator import index

from kvreplay.errors import PluginError
from kvreplay.plugins.loading import name_of


def failure(plugin: object, request: int | str, error: Exception) -> PluginError:
    """The error for a plug-in that raised. `request` is a row number, or words for the moment."""
    frames = traceback.extract_tb(error.__traceback__)
    # The first frame is our call; the second is the plug-in's method.
    own = [frame for frame in frames[1:] if frame.filename == frames[1].filename]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return PluginError(f"{name_of(plugin)} raised {error!r} at {_when(request)}{place}")


def illegal(plugin: object, request: int | str, answer: object, expected: str) -> PluginError:
    return PluginError(
        f"{name_of(plugin)} answered {answer!r} at {_when(request)}; expected {expected}"
    )


def _when(request: int | str) -> str:
    return request if isinstance(request, str) else f"request {request}"


def whole(answer: object) -> int:
    """The answer as an index, or -1."""
    try:
        return -1 if isinstance(answer, bool) else index(answer)  # type: ignore[arg-type]
    except TypeError:
        return -1


def number(plugin: object, request: int | str, answer: object) -> float:
    """The answer as a float that can be ordered."""
    if getattr(answer, "shape", None) == ():  # a NumPy scalar, or an array of no dimensions
        answer = getattr(answer, "item", lambda: None)()
    if isinstance(answer, float | int | Real):
        try:
            if not math.isnan(answer):
                return float(answer)
        except OverflowError:
            pass
    raise illegal(plugin, request, answer, "a number")


def order(plugin: object, request: int, answer: object) -> tuple[float, ...]:
    """A number or a tuple of numbers, as a tuple."""
    if type(answer) is float and answer == answer:
        return (answer,)
    try:
        items = answer if isinstance(answer, tuple) and answer else (answer,)
        return tuple(n if type(n) is int else number(plugin, request, n) for n in items)
    except PluginError:
        raise illegal(plugin, request, answer, "a number, or a tuple of numbers") from None
