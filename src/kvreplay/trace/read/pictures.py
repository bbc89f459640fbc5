"""Pictures and other media in a chat. Each has the tokens that the text does not explain."""

import re
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvreplay.arrays import MISSING, Ints
from kvreplay.trace.model import PICTURE_COLUMNS
from kvreplay.trace.read.rows import Rows
from kvreplay.trace.read.values import hash_bytes

_Tokens: TypeAlias = NDArray[np.uint32]

MEDIA = {"image_url", "input_audio", "image", "input_image", "file", "document", "video_url"}
MEDIA |= {"input_file", "audio_url", "blob", "uri"}
MEDIA_MARK = re.compile(rf"(<\|(?:{'|'.join(sorted(MEDIA))}) -?[0-9a-f]+\|>)")
_FILLER = 2**32 - 1


def mark(kind: str, content: str) -> str:
    """The bytes of a picture are not tokens, but different pictures are different prefixes."""
    return f"<|{kind} {hash_bytes(content.encode(errors='surrogatepass')):x}|>"


def has_pictures(pieces: list[str]) -> bool:
    return any(map(MEDIA_MARK.search, pieces))


class Pictures:
    """The first prompt to hold a picture settles its length, so that later ones share it."""

    def __init__(self, encode: Callable[[list[str]], _Tokens]) -> None:
        self._encode = encode
        self._lengths: dict[str, int] = {}
        self.last = (0, 0, 0, 0)  # of the last prompt, as in PICTURE_COLUMNS

    def prompt(self, pieces: list[str], logged_tokens: int) -> _Tokens:
        """The new pictures share evenly what the rest leaves of `logged_tokens`."""
        runs: list[list[str]] = [[]]  # each but the last ends with a picture's mark
        for piece in pieces:
            for index, part in enumerate(MEDIA_MARK.split(piece)):
                runs[-1].append(part)
                if index % 2:
                    runs.append([])
        marks = [run[-1] for run in runs[:-1]]
        texts = list(map(self._encode, runs))
        if new := [each for each in marks if each not in self._lengths]:
            explained = sum(map(len, texts)) + sum(self._lengths.get(each, 0) for each in marks)
            self._lengths |= dict.fromkeys(new, max(logged_tokens - explained, 0) // len(new))
        parts = []
        for text, each in zip(texts, marks, strict=False):
            parts += [text, np.full(self._lengths[each], _FILLER, np.uint32)]
        sizes = list(map(len, parts))
        self.last = len(marks), sum(sizes[1::2]), sizes[0], sum(sizes)
        return np.concatenate([*parts, texts[-1]])


def picture_columns(rows: Rows) -> dict[str, Ints]:
    """A Trace's picture columns. Tokens logged alone are one picture at the prompt's end."""
    if "picture_tokens" not in rows or rows["picture_tokens"].max() <= 0:
        return {}
    count, tokens, start, end = (rows[name] for name in PICTURE_COLUMNS)
    tokens = tokens.clip(0, rows["input"])
    end = np.where(end == MISSING, rows["input"], end).clip(tokens, rows["input"])
    start = np.where(start == MISSING, end, start).clip(0, end - tokens)
    columns = (count.clip(1), tokens, start, end)
    return {name: each * (tokens > 0) for name, each in zip(PICTURE_COLUMNS, columns, strict=True)}
