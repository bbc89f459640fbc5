"""A request's prompts as tokens, and the filler that answers them."""

from typing import Any, NamedTuple

import numpy as np

from kvreplay.live.ask import MOST_CHOICES, Ask
from kvreplay.live.chat_template import ChatTemplate
from kvreplay.live.refusals import Refusal
from kvreplay.record.prompts import SentPrompt, prompts_of
from kvreplay.trace.limits import BYTES_PER_TOKEN
from kvreplay.trace.read.content import Tokens, estimate, load_tokenizer

FILLER = " the"  # one token in every vocabulary for English, and in the estimate


class ServedPrompt(NamedTuple):
    tokens: Tokens
    filler: int  # each token of its reply, as a next turn would have it
    scope: str  # prompts that differ in this share no KV

    def with_reply(self, length: int) -> Tokens:
        return np.concatenate([self.tokens, np.full(length, self.filler, np.uint32)])


class Prompter:
    def __init__(self, tokenizer: str | None) -> None:
        self._tokenizer: Any = load_tokenizer(tokenizer) if tokenizer else None
        self._template = ChatTemplate(tokenizer) if tokenizer else None
        self.is_slow = tokenizer is not None
        self._filler = int(self._encode(FILLER, False)[-1])

    def prompts(self, ask: Ask) -> list[ServedPrompt]:
        """One for each choice of the reply."""
        try:
            sent = prompts_of("chat" if ask.is_chat else "completions", ask.body | {"model": None})
            if len(sent) * (copies := ask.fields.n or 1) > MOST_CHOICES:
                raise Refusal(f"A request may have {MOST_CHOICES} choices at most.", param="n")
            prompts = [self._prompt(ask, each) for each in sent]
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise Refusal(f"The prompt is not valid: {error}") from None
        if not all(len(each.tokens) for each in prompts):
            raise Refusal("The prompt cannot be empty.", param="prompt")
        return [each for each in prompts for _ in range(copies)]

    def _prompt(self, ask: Ask, sent: SentPrompt) -> ServedPrompt:
        if sent.tokens is not None:
            return ServedPrompt(sent.tokens, self._filler, sent.scope)
        if sent.has_media:
            raise Refusal("Only text is simulated: the tokens of a picture are not known.")
        text, fields = "".join(sent.pieces), ask.fields
        if self._template:
            text = self._template.render(fields) if ask.is_chat else text
            special = fields.add_special_tokens
            tokens = self._encode(text, not ask.is_chat if special is None else special)
            return ServedPrompt(tokens, self._filler, sent.scope)
        text += "<|assistant|>\n" * (ask.is_chat and fields.add_generation_prompt)
        # The last token ends with the start of the reply, so that a next turn has the same tokens.
        length = -(-len(text.encode()) // BYTES_PER_TOKEN)
        tokens = self._encode(text + 2 * FILLER, False)
        return ServedPrompt(tokens[:length], int(tokens[length]), sent.scope)

    def _encode(self, text: str, adds_special: bool) -> Tokens:
        if self._tokenizer is None:
            return estimate(text.encode())
        # Only a batch lets other threads run meanwhile.
        (encoded,) = self._tokenizer.encode_batch([text], add_special_tokens=adds_special)
        return np.array(encoded.ids, dtype=np.uint32)
