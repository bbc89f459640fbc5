"""Values from flags and files, checked against their declared types, with plain messages.

Case never matters in a field's name or in a choice, and a number may be written in any way.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from functools import cache
from typing import Any

import msgspec
from msgspec import inspect as types

from kvreplay.errors import unknown_name

TRUTHS = {"true": True, "false": False, "1": True, "0": False}


def converted(value: object, declared: Any) -> Any:
    """Raises a ValueError that names the place within `value`, and what was expected there."""
    return msgspec.convert(tidied(value, declared), declared)


def tidied(value: object, declared: Any) -> Any:
    """`value` as plain data, with names, choices and numbers spelt as its type has them."""
    return _tidy(value, _type_info(declared), "")


@cache
def _type_info(declared: Any) -> types.Type:
    return types.type_info(declared)


def _tidy(value: Any, kind: types.Type, place: str) -> Any:
    choices = _choices(kind)
    structs = [each for each in choices if isinstance(each, types.StructType)]
    if structs and isinstance(value, Mapping):
        return _tidy_fields(value, structs, place)
    for each in choices:
        if isinstance(each, types.DictType) and isinstance(value, Mapping):
            return {
                _tidy(key, each.key_type, place): _tidy(item, each.value_type, f"{place}.{key}")
                for key, item in value.items()
            }
        if not isinstance(value, list | tuple):
            continue
        if isinstance(each, types.CollectionType) and len(value) >= (each.min_length or 0):
            return [_tidy(v, each.item_type, f"{place}[{n}]") for n, v in enumerate(value)]
        if isinstance(each, types.TupleType) and len(value) == len(each.item_types):
            return [_tidy(v, t, place) for v, t in zip(value, each.item_types, strict=True)]
    # Text stays text where that is allowed, and a number a number.
    for each in sorted(choices, key=lambda each: not isinstance(each, types.StrType)):
        with suppress(ArithmeticError, LookupError, ValueError):
            return _scalar(value, each, place)
    if isinstance(value, str) and isinstance(choices[0], types.LiteralType):
        names = map(str, choices[0].values)
        raise ValueError(_at(place, str(unknown_name("value", value, names))))
    expected = " or ".join(dict.fromkeys(filter(None, map(_describe, choices))))
    raise ValueError(_at(place, f"expected {expected}, got {_shown(value)}"))


def _choices(kind: types.Type) -> list[types.Type]:
    if isinstance(kind, types.Metadata):
        return _choices(kind.type)
    if isinstance(kind, types.UnionType):
        return [choice for each in kind.types for choice in _choices(each)]
    return [kind]


def _tidy_fields(value: Mapping[Any, Any], kinds: list[types.StructType], place: str) -> Any:
    given = {str(name).lower(): item for name, item in value.items()}
    if len(given) < len(value):
        raise ValueError(_at(place, "a field is given twice, in different case"))
    kind, tidy = kinds[0], {}
    if tag_field := kind.tag_field:
        tags = types.LiteralType(tuple(str(each.tag) for each in kinds))
        tidy[tag_field] = _tidy(given.pop(tag_field, None), tags, f"{place}.{tag_field}")
        kind = next(each for each in kinds if each.tag == tidy[tag_field])
    fields = {field.encode_name: field for field in kind.fields}
    for name, item in given.items():
        if name in fields:
            tidy[name] = _tidy(item, fields[name].type, f"{place}.{name}")
        elif kind.forbid_unknown_fields:
            raise ValueError(_at(place, str(unknown_name("field", name, fields))))
    for name, field in fields.items():
        if field.required and name not in given:
            raise ValueError(_at(place, f"missing required field {name!r}"))
    if hasattr(kind.cls, "__post_init__"):  # its own check across its fields
        try:
            msgspec.convert(tidy, kind.cls)
        except msgspec.ValidationError as error:
            raise ValueError(_at(place, str(error))) from None
    return tidy


def _scalar(value: Any, kind: types.Type, place: str) -> Any:
    """Raises where the value is not of that kind."""
    if isinstance(kind, types.AnyType) or (isinstance(kind, types.NoneType) and value is None):
        return value
    if isinstance(kind, types.StrType) and isinstance(value, str):
        if len(value) >= (kind.min_length or 0):
            return value
    elif isinstance(kind, types.LiteralType):
        return {str(each).lower(): each for each in kind.values}[str(value).lower()]
    elif isinstance(kind, types.BoolType):
        return TRUTHS[str(value).lower()]
    elif isinstance(kind, types.IntType | types.FloatType) and not isinstance(value, bool):
        exact = Decimal(str(value))
        is_whole = isinstance(kind, types.IntType)
        if math.isfinite(float(exact)) and not (is_whole and exact != int(exact)):
            number = int(exact) if is_whole or isinstance(value, int) else float(exact)
            if _is_within(number, kind):
                return number
    raise ValueError(place)


def _is_within(number: float, kind: types.IntType | types.FloatType) -> bool:
    return (
        (kind.ge is None or number >= kind.ge)
        and (kind.gt is None or number > kind.gt)
        and (kind.le is None or number <= kind.le)
        and (kind.lt is None or number < kind.lt)
    )


def _describe(kind: types.Type) -> str:
    if isinstance(kind, types.IntType | types.FloatType):
        limits = {"from": kind.ge, "above": kind.gt, "up to": kind.le, "below": kind.lt}
        words = [f"{word} {limit:,.10g}" for word, limit in limits.items() if limit is not None]
        number = "a whole number" if isinstance(kind, types.IntType) else "a finite number"
        return " ".join([number, *words])
    if isinstance(kind, types.CollectionType):
        return "a list with something in it" if kind.min_length else "a list"
    if isinstance(kind, types.LiteralType):
        return f"one of {', '.join(map(str, kind.values))}"
    words_by_kind = {types.StrType: "some text", types.BoolType: "true or false"}
    words_by_kind |= {types.NoneType: "", types.TupleType: "a list of another length"}
    return words_by_kind.get(type(kind), "a table of fields")


def _shown(value: object) -> str:
    text = "nothing" if value is None else repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _at(place: str, message: str) -> str:
    place = place.removeprefix(".")
    is_only_an_index = place.startswith("[") and "." not in place  # of a flag that repeats
    return message if not place or is_only_an_index else f"{place}: {message}"
