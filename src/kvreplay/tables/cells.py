"""Names and values as people write them, and how a message shows them."""

import re
from typing import Any

_NULL_WORDS = {"", "null", "none", "na", "n/a", "#n/a", "\\n"}


def plain_name(name: object) -> str:
    """A column's name without what people vary: case, spaces, underscores, hyphens, brackets."""
    return re.sub(r"[\s_\-()\[\]\ufeff]+", "", str(name)).lower()


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in _NULL_WORDS)


def shown(value: Any) -> str:
    """A value from a file, short enough for a message."""
    if value is None:
        return "missing or null"
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "a list"
    if isinstance(value, int) and value.bit_length() > 128:
        return "a huge number"
    text = repr(value[:60] if isinstance(value, str | bytes) else value)
    return text if len(text) <= 50 else text[:47] + "..."
