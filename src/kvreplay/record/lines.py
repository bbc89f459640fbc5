"""A finished request as lines of the trace."""

import math
from collections.abc import Iterable
from typing import Any, Literal

import msgspec
import numpy as np

from kvreplay.record.exchange import Exchange
from kvreplay.record.hashing import BlockHasher
from kvreplay.record.prompts import SentPrompt, conversation_of, prompts_of
from kvreplay.record.replies import SeenReply
from kvreplay.trace.limits import BYTES_PER_TOKEN, MAX_TOKENS
from kvreplay.trace.read.content import Tokens, read_tokens

LINE_START = b'{"kvreplay_record":1,"block_size":'


class RecordedLine(msgspec.Struct, kw_only=True, omit_defaults=True):
    """Everything that is ever written."""

    kvreplay_record: int  # the format's version
    block_size: int
    timestamp: int
    input_length: int
    output_length: int
    model: str
    ids_from: Literal["tokens", "text"]
    lengths_estimated: bool = False
    ttft_ms: float | None = None
    e2e_ms: float | None = None
    cached_tokens: int | None = None
    replica: str | None = None
    hash_ids: list[int]


def encoded(lines: list[RecordedLine]) -> bytes:
    return msgspec.json.Encoder().encode_lines(lines)


def lines_of(
    exchange: Exchange, reply: SeenReply, hasher: BlockHasher, replica: str | None
) -> list[RecordedLine]:
    """A line for each choice, as an engine runs each as a request of its own."""
    request = exchange.request()
    prompts = prompts_of(exchange.api, request)
    choices = [reply.choices[index] for index in range(len(reply.choices))]
    per_prompt, left_over = divmod(len(choices), len(prompts))
    is_cut = not exchange.response_ended and per_prompt < (request.get("n") or 1)
    if left_over or is_cut or not reply.is_finished:
        raise ValueError("choices that do not match the prompts")
    tokens = [
        _exact_tokens(prompt, choices[place * per_prompt].prompt_token_ids)
        for place, prompt in enumerate(prompts)
    ]
    inputs, inputs_are_exact = _lengths(
        reply.input_tokens or None,
        [None if each is None else len(each) for each in tokens],
        map(hasher.estimated_length, prompts),
    )
    outputs, outputs_are_exact = _lengths(
        reply.output_tokens,
        [choice.token_id_count or None for choice in choices],
        [math.ceil(choice.text_bytes / BYTES_PER_TOKEN) for choice in choices],
    )
    stored_as = conversation_of(request) or reply.id
    lines = []
    for place, (prompt, own, length) in enumerate(zip(prompts, tokens, inputs, strict=True)):
        # The tokens of all pictures are the same placeholders, so only the text tells them apart.
        exact = own if own is not None and len(own) == length and not prompt.has_media else None
        if exact is None:
            ids = hasher.text_ids(prompt, length, stored_as)
        else:
            ids = hasher.token_ids(prompt.scope, exact)
        lines += [
            RecordedLine(
                kvreplay_record=1,
                block_size=hasher.block_size,
                timestamp=exchange.arrival_epoch_ms,
                input_length=length,
                output_length=output,
                model=f"model-{hasher.hash(request.get('model')) % 16**8:08x}",
                ids_from="text" if exact is None else "tokens",
                lengths_estimated=not (inputs_are_exact and outputs_are_exact),
                replica=replica,
                hash_ids=ids,
            )
            for output in outputs[place * per_prompt : (place + 1) * per_prompt]
        ]
    if len(lines) == 1:  # what was observed of several choices together is true of none of them
        _add_observed(lines[0], reply)
    return lines


def _exact_tokens(prompt: SentPrompt, from_server: list[int] | None) -> Tokens | None:
    return read_tokens(from_server) if from_server else prompt.tokens


def _lengths(
    total: int | None, counts: list[int | None], estimates: Iterable[int]
) -> tuple[list[int], bool]:
    """Each part's tokens, adding up to the server's total, and whether none of them is a guess."""
    known = [count for count in counts if count is not None]
    if len(known) == len(counts) and total in (None, sum(known)):
        return known, True
    if total is not None:
        _check_count(total)
        if len(counts) == 1:
            return [total], True
    weights = [max(estimate, 1) for estimate in estimates]
    if total is None:
        return weights, False
    each = min(total // len(weights), 1)  # so that no part is left empty
    ends = np.cumsum(weights) * (total - each * len(weights)) // sum(weights)
    return (np.diff(ends, prepend=0) + each).tolist(), False


def _add_observed(line: RecordedLine, reply: SeenReply) -> None:
    line.e2e_ms = round(reply.end_ms, 3)
    if reply.first_token_ms is not None:
        line.ttft_ms = round(reply.first_token_ms, 3)
    if reply.cached_tokens is not None:
        _check_count(reply.cached_tokens)
        line.cached_tokens = reply.cached_tokens


def _check_count(count: Any) -> None:
    if type(count) is not int or not 0 <= count <= MAX_TOKENS:
        raise ValueError("a count that is not a number of tokens")
