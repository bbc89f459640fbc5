"""Rows that hold the prompt itself, as token ids, chat messages or text, turned into block ids."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvreplay.arrays import MISSING, Ints, Lists
from kvreplay.errors import DataError, UsageError
from kvreplay.tables.cells import is_null
from kvreplay.trace.limits import BYTES_PER_TOKEN, MAX_STRETCH
from kvreplay.trace.model import PICTURE_COLUMNS
from kvreplay.trace.read.columns import Field, values_of
from kvreplay.trace.read.formats.records import embedded_json, listed, member, nested
from kvreplay.trace.read.log import FileLog
from kvreplay.trace.read.pages import as_list
from kvreplay.trace.read.pictures import MEDIA, Pictures, has_pictures, mark
from kvreplay.trace.read.rows import Rows
from kvreplay.trace.read.values import hash_bytes, read_ids
from kvreplay.words.notices import notice

Tokens = NDArray[np.uint32]

# Clients move these from one message to another between turns, and the model never sees them.
_NOT_PROMPT = {"cache_control"}
# The engine cached these before the answer, and chat templates leave them out of the next turn.
_REASONING = ("reasoning_content", "reasoning")
# Claude Code starts its system prompt with this and a hash of the request. vLLM drops the block.
_BILLING_BLOCK = "x-anthropic-billing-header"
_NO_TOKENS: Tokens = np.empty(0, np.uint32)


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
        if _is_chat(value):
            return self.pieces(chat_pieces(value))
        if isinstance(value, list) and not any(isinstance(item, str | list) for item in value):
            return read_tokens(value)
        if not isinstance(value, str):
            raise ValueError("the text of one prompt")
        return self.pieces([value]) if self.estimates else self._tokenize(value)

    def pieces(self, pieces: list[str]) -> Tokens:
        if not self.estimates:
            return np.concatenate([_NO_TOKENS, *map(self._tokenize_message, pieces)])
        return estimate("".join(pieces).encode(errors="surrogatepass"))

    def reply_length(self, value: Any) -> int:
        return len(self.text(_message_body(reply_message(value))))

    def extended(self, prompt: Tokens, text: str) -> Tokens:
        """The prompt and then the text, as a later prompt would have them: with no padding."""
        if not self.estimates:
            return np.concatenate([prompt, self._tokenize_message(text)])
        return estimate(prompt.tobytes().rstrip(b"\0") + text.encode(errors="surrogatepass"))

    def _tokenize(self, text: str) -> Tokens:
        if self._tokenizer is None:
            self._tokenizer = load_tokenizer(str(self._name))
        text = text.encode(errors="replace").decode()
        return np.array(self._tokenizer.encode(text, add_special_tokens=False).ids, dtype=np.uint32)


def estimate(text: bytes) -> Tokens:
    return np.frombuffer(text + bytes(-len(text) % BYTES_PER_TOKEN), dtype="<u4")


def load_tokenizer(name: str) -> Any:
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
        opening = [{"role": "system", "content": system}] if system else []
        for message in opening + messages:
            pieces.append(_piece(member(message, "role"), _message_body(message)))
    except RecursionError:
        raise ValueError("messages that are nested less deeply") from None
    return pieces


def _piece(role: Any, body: str) -> str:
    return f"<|{role}|>\n{body}\n"


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def reply_message(value: Any) -> Any:
    """A reply as a message, whether it is given as text, a message or an API's choices."""
    if isinstance(value, list) and value and member(value[0], "type") is None:
        value = value[0]
    if isinstance(value, dict):
        return member(value, "message") or {"content": member(value, "text")} | value
    return {"content": value}


def _message_body(message: Any) -> str:
    calls = [member(message, name) for name in ("name", "tool_calls", "function_call")]
    content = _content(nested(message, "content", "parts"))
    return content + "".join(map(_canonical, filter(None, calls)))


def _content(content: Any) -> str:
    if isinstance(content, list):
        return "".join(map(_content, content))
    if isinstance(text := member(content, "text"), str):
        return "" if text.startswith(_BILLING_BLOCK) else text
    if member(content, "type") == "text" and isinstance(text := member(content, "content"), str):
        return text
    if member(content, "cachePoint"):  # Bedrock's cache_control
        return ""
    if isinstance(kind := member(content, "type"), str) and kind in MEDIA:
        return mark(kind, _canonical(content))
    if kind == "tool_result" and has_pictures([inner := _content(member(content, "content"))]):
        return inner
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


class ContentReader:
    """Turns one file's prompts into lengths and block ids."""

    def __init__(self, file: FileLog, encoder: Encoder, block_size: int) -> None:
        self.file = file
        self.encoder = encoder
        self.block_size = block_size
        self._has_seen_words = False
        self._pictures = Pictures(encoder.pieces)

    def read(
        self, fields: Mapping[str, Field], rows: Rows, faults: dict[int, str]
    ) -> tuple[Lists, Lists | None]:
        """The ids of each prompt and, if there are replies, of the full blocks of both.

        Replaces the lengths that `rows` took from the file, which may be MISSING.
        """
        stated = rows["input"]
        prompts: list[Tokens | None] = [None] * len(stated)
        if "token_ids" in fields:
            prompts = fields["token_ids"].each(read_tokens, None)
            for row, tokens in enumerate(prompts):
                if tokens is not None and stated[row] not in (MISSING, len(tokens)):
                    found = f"{fields['input_length'].name} is {stated[row]}"
                    faults.setdefault(row, f"{found}, but there are {len(tokens):,} token ids")
        for name, encode in (("messages", partial(self._chats, rows)), ("text", self._texts)):
            if name in fields:
                pairs = zip(prompts, encode(fields), strict=True)
                prompts = [second if first is None else first for first, second in pairs]
                rows["logged"] = np.where(stated > 0, stated, MISSING)
        if "logged" in rows and self.encoder.estimates:
            self.file.log.warn(notice("tokens_estimated", bytes=BYTES_PER_TOKEN))
        for row, tokens in enumerate(prompts):
            if tokens is None and stated[row] == MISSING:
                faults.setdefault(row, "the prompt is missing or null")
        known = [_NO_TOKENS if tokens is None else tokens for tokens in prompts]
        lengths = (stated[row] if each is None else len(each) for row, each in enumerate(prompts))
        rows["input"] = np.fromiter(lengths, np.int64)
        rows["output"] = self._output_lengths(fields, rows["output"])
        both = self._with_replies(fields, known, rows)
        if not any(map(len, both)):
            return self._ids(known), None
        size = self.block_size
        rows["reply_tokens"] = np.array(list(map(len, both)), dtype=np.int64) - rows["input"]
        for row, (prompt, longer) in enumerate(zip(known, both, strict=True)):
            if len(longer) and len(prompt) % size == 0:  # so that no padding ends a full block
                known[row] = longer[: len(prompt)]
        # The last token has no KV.
        full_blocks = [each[: (len(each) - 1) // size * size] for each in both]
        return self._ids(known), self._ids(full_blocks)

    def _ids(self, prompts: list[Tokens]) -> Lists:
        ids = [block_ids(tokens, self.block_size) for tokens in prompts]
        counts = np.array(list(map(len, ids)), dtype=np.int64)
        return Lists(np.fromiter(chain.from_iterable(ids), np.int64), counts)

    def _with_replies(
        self, fields: Mapping[str, Field], prompts: list[Tokens], rows: Rows
    ) -> list[Tokens]:
        """Each prompt followed by its reply; empty where the row does not have all of that."""

        def joined(row: int) -> Tokens:
            if not is_null(token_ids[row]):
                return np.concatenate([prompts[row], read_tokens(reply_ids[row] or [])])
            message = reply_message(replies[row])
            body = _message_body(message)
            if not body or any(member(message, name) for name in _REASONING):
                return _NO_TOKENS
            if not is_null(messages[row]) or _is_chat(texts[row]):
                body = _piece("assistant", body)
            return self.encoder.extended(prompts[row], body)

        names = ("token_ids", "output_token_ids", "messages", "text", "output_text")
        columns = (values_of(fields, name, len(prompts)) for name in names)
        token_ids, reply_ids, messages, texts, replies = columns
        both = [_NO_TOKENS] * len(prompts)
        for row, output in enumerate(rows["output"].tolist()):
            # A reply that cannot be read is a fault only where its length depends on it.
            with suppress(ValueError, RecursionError):
                tokens = joined(row)
                reply_tokens = len(tokens) - len(prompts[row])
                if len(prompts[row]) and 0 < output <= MAX_STRETCH * reply_tokens:
                    both[row] = tokens
        return both

    def _chats(self, rows: Rows, fields: Mapping[str, Field]) -> list[Tokens | None]:
        messages = as_list(fields["messages"].column)
        tools, systems = (values_of(fields, name, len(messages)) for name in ("tools", "system"))
        logged = rows["input"].tolist()
        chats = zip(messages, tools, systems, logged, range(len(messages)), strict=True)
        column = [None if is_null(chat[0]) else list(chat) for chat in chats]
        whole = Field(fields["messages"].name, column, fields["messages"].faults)
        pictures = np.zeros((len(PICTURE_COLUMNS), len(messages)), np.int64)
        prompts = whole.each(lambda chat: self._chat(pictures, *chat), None)
        if pictures.any():
            rows |= dict(zip(PICTURE_COLUMNS, pictures, strict=True))
        return prompts

    def _chat(
        self, pictures: Ints, messages: Any, tools: Any, system: Any, logged_tokens: int, row: int
    ) -> Tokens:
        pieces, said = chat_pieces(messages, tools, system), listed(messages)
        if said and all(member(one, key) is None for one in said for key in ("content", "parts")):
            raise ValueError("messages that have a content")
        if not has_pictures(pieces):
            return self.encoder.pieces(pieces)
        if logged_tokens > 0:
            self.file.log.note(notice("pictures_sized"), "they have what the text leaves of it")
        else:
            self.file.log.warn(notice("pictures_unsized"))
        tokens = self._pictures.prompt(pieces, logged_tokens)
        pictures[:, row] = self._pictures.last
        return tokens

    def _texts(self, fields: Mapping[str, Field]) -> list[Tokens | None]:
        text = fields["text"]
        self._has_seen_words = self._has_seen_words or not all(
            str(value).replace(".", "").isdigit() for value in as_list(text.column)
        )
        if not self._has_seen_words:
            hint = f"--column input_length={text.name}"
            raise self.file.error(f"{text.name} holds numbers, not text; try {hint}")
        return text.each(self.encoder.text, None, words_are_null=False)

    def _output_lengths(self, fields: Mapping[str, Field], lengths: Ints) -> Ints:
        for name, length_of in (
            ("output_token_ids", lambda value: len(read_tokens(value))),
            ("output_text", self.encoder.reply_length),
        ):
            if name in fields and (lengths == MISSING).any():
                found = fields[name].each(length_of, MISSING, words_are_null=False)
                lengths = np.where(lengths == MISSING, found, lengths)
        return lengths
