"""Text, chat messages and token ids as block ids."""

import json
import os
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvreplay.errors import DataError, UsageError
from kvreplay.trace.formats.layout import member
from kvreplay.trace.values import embedded_json, hash_bytes, read_ids

DEFAULT_BLOCK_SIZE = 16
BYTES_PER_TOKEN = 4  # the estimate; it makes four bytes of text one 32-bit "token"
Tokens = NDArray[np.uint32]

# Clients move these from one message to another between turns, and the model never sees them.
_NOT_PROMPT = {"cache_control"}
_MEDIA = {"image_url", "input_audio", "image", "input_image", "file", "document", "video_url"}


def block_ids(tokens: Tokens, block_size: int) -> list[int]:
    """A hash of each block's own tokens. Chaining makes a block stand for its whole prefix."""
    data, step = tokens.astype("<u4", copy=False).tobytes(), 4 * block_size
    return [hash_bytes(data[start : start + step]) for start in range(0, len(data), step)]


def read_tokens(value: Any) -> Tokens:
    plain = isinstance(value, list) and set(map(type, value)) <= {int}
    ids = value if plain else read_ids(value)
    if ids and not (min(ids) >= 0 and max(ids) < 2**32):
        raise ValueError("a list of token ids, each from 0 to 2^32 − 1")
    return np.array(ids, dtype=np.uint32)


class Encoder:
    """Tokenizes, or estimates. Each piece of a prompt is encoded alone, so prefixes stay equal."""

    def __init__(self, tokenizer: str | None) -> None:
        self.estimates = not tokenizer
        self._name = tokenizer
        self._tokenizer: Any = None
        # Every turn repeats the messages before it.
        self._tokenize_message = lru_cache(maxsize=4096)(self._tokenize)

    def text(self, value: Any) -> Tokens:
        if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str | list):
            value = value[0]
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return self.pieces(chat_pieces(value))
        if isinstance(value, list) and not any(isinstance(item, str | list) for item in value):
            return read_tokens(value)
        if not isinstance(value, str):
            raise ValueError("the text of one prompt")
        return self.pieces([value]) if self.estimates else self._tokenize(value)

    def pieces(self, pieces: list[str]) -> Tokens:
        if not self.estimates:
            return np.concatenate([np.empty(0, np.uint32), *map(self._tokenize_message, pieces)])
        data = "".join(pieces).encode(errors="surrogatepass")
        return np.frombuffer(data + bytes(-len(data) % BYTES_PER_TOKEN), dtype="<u4")

    def reply_length(self, value: Any) -> int:
        """The tokens of a reply: its text, a message, or the first of an API's choices."""
        if isinstance(value, list) and value and member(value[0], "type") is None:
            value = value[0]
        if isinstance(value, dict):
            value = _message_body(
                member(value, "message") or {"content": member(value, "text")} | value
            )
        return len(self.text(_content(value)))

    def _tokenize(self, text: str) -> Tokens:
        if self._tokenizer is None:
            self._tokenizer = _load_tokenizer(str(self._name))
        text = text.encode(errors="replace").decode()
        return np.array(self._tokenizer.encode(text, add_special_tokens=False).ids, dtype=np.uint32)


def _load_tokenizer(name: str) -> Any:
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise UsageError("--tokenizer needs: pip install 'kvreplay[tokenizers]'") from None
    path = os.path.join(name, "tokenizer.json") if os.path.isdir(name) else name
    try:
        if not (os.path.exists(name) or name.endswith(".json")):
            from huggingface_hub import hf_hub_download

            path = hf_hub_download(name, "tokenizer.json")
        with open(path, encoding="utf-8") as file:
            definition = json.load(file)
        # Some tokenizers come set to cut or pad every text to their model's length.
        whole = Tokenizer.from_str(json.dumps(definition | {"truncation": None, "padding": None}))
        return whole.compile() if hasattr(whole, "compile") else whole  # needed from tokenizers 1.0
    except Exception as error:  # tokenizers raises plain Exception
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
        raise DataError(
            f"--tokenizer {name}: cannot load it ({reason}); "
            "expected a hub name or a tokenizer.json"
        ) from None


def chat_pieces(messages: Any, tools: Any = None, system: Any = None) -> list[str]:
    """Tools, then the messages in order. A longer conversation only adds pieces at the end."""
    messages = embedded_json(messages)
    if not isinstance(messages, list) or not all(isinstance(one, dict) for one in messages):
        raise ValueError("a list of messages")
    try:
        pieces = [f"<|tools|>\n{_canonical(embedded_json(tools))}\n"] if tools else []
        for message in [{"role": "system", "content": system}] * bool(system) + messages:
            pieces.append(f"<|{member(message, 'role')}|>\n{_message_body(message)}\n")
    except RecursionError:
        raise ValueError("messages that are nested less deeply") from None
    return pieces


def _message_body(message: Any) -> str:
    calls = [member(message, name) for name in ("name", "tool_calls", "function_call")]
    return _content(member(message, "content")) + "".join(_canonical(c) for c in calls if c)


def _content(content: Any) -> str:
    if isinstance(content, list):
        return "".join(map(_content, content))
    if isinstance(text := member(content, "text"), str):
        return text
    if isinstance(kind := member(content, "type"), str) and kind in _MEDIA:
        # The bytes of a picture are not tokens, but different pictures are different prefixes.
        return f"<|{kind} {hash_bytes(_canonical(content).encode(errors='surrogatepass')):x}|>"
    return content if isinstance(content, str) else "" if content is None else _canonical(content)


def _canonical(value: Any) -> str:
    """JSON that does not depend on key order, or on the nulls that Parquet adds."""

    def cleaned(part: Any) -> Any:
        if isinstance(part, dict):
            return {
                k: cleaned(v) for k, v in part.items() if v is not None and k not in _NOT_PROMPT
            }
        return list(map(cleaned, part)) if isinstance(part, list) else part

    return json.dumps(cleaned(value), sort_keys=True, ensure_ascii=False, default=str)
