"""Rows that hold the prompt itself, as token ids, chat messages or text."""

from collections.abc import Mapping

import numpy as np

from kvreplay.arrays import Ints
from kvreplay.trace.columns import MISSING, Field
from kvreplay.trace.log import FileLog
from kvreplay.trace.pages import Lists, as_list
from kvreplay.trace.prompts import (
    BYTES_PER_TOKEN,
    Encoder,
    Tokens,
    block_ids,
    chat_pieces,
    read_tokens,
)
from kvreplay.trace.rows import Rows
from kvreplay.trace.values import is_null


class ContentReader:
    """Turns one file's prompts into lengths and block ids."""

    def __init__(self, file: FileLog, encoder: Encoder, block_size: int) -> None:
        self.file = file
        self.encoder = encoder
        self.block_size = block_size
        self._has_seen_words = False

    def read(self, fields: Mapping[str, Field], rows: Rows, faults: dict[int, str]) -> Lists:
        """Replaces the lengths that `rows` took from the file, which may be MISSING."""
        stated = rows["input"]
        prompts: list[Tokens | None] = [None] * len(stated)
        if "token_ids" in fields:
            prompts = fields["token_ids"].each(read_tokens, None)
            for row, tokens in enumerate(prompts):
                if tokens is not None and stated[row] not in (MISSING, len(tokens)):
                    found = f"{fields['input_length'].name} is {stated[row]}"
                    faults.setdefault(row, f"{found}, but there are {len(tokens):,} token ids")
        for name, encode in (("messages", self._chats), ("text", self._texts)):
            if name in fields:
                pairs = zip(prompts, encode(fields), strict=True)
                prompts = [second if first is None else first for first, second in pairs]
                rows["logged"] = np.where(stated > 0, stated, MISSING)
        if "logged" in rows and self.encoder.estimates:
            self.file.log.warn(
                f"tokens are estimated from the text, at {BYTES_PER_TOKEN} bytes each; "
                "--tokenizer counts them"
            )
        lengths, ids = [], []
        for row, tokens in enumerate(prompts):
            if tokens is None:
                faults.setdefault(row, "the prompt is missing or null")
            lengths.append(0 if tokens is None else len(tokens))
            ids += [] if tokens is None else block_ids(tokens, self.block_size)
        rows["input"] = np.array(lengths, dtype=np.int64)
        rows["output"] = self._output_lengths(fields, rows["output"])
        return Lists(np.array(ids, dtype=np.int64), -(-rows["input"] // self.block_size))

    def _chats(self, fields: Mapping[str, Field]) -> list[Tokens | None]:
        messages = as_list(fields["messages"].column)
        tools, systems = (
            as_list(fields[name].column) if name in fields else [None] * len(messages)
            for name in ("tools", "system")
        )
        chats = zip(messages, tools, systems, strict=True)
        column = [None if is_null(chat[0]) else list(chat) for chat in chats]
        whole = Field(fields["messages"].name, column, fields["messages"].faults)
        return whole.each(lambda chat: self.encoder.pieces(chat_pieces(*chat)), None)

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
        if (lengths == MISSING).any():
            self.file.log.warn(
                "requests that give no output length are taken as prefill only; max_tokens is a "
                "cap, and is used only with --column output_length=max_tokens"
            )
        return np.maximum(lengths, 0)
