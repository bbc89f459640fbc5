"""A finished request as lines of the trace."""

import math
import secrets
from collections import deque
from collections.abc import Iterable
from typing import Any, Literal

import msgspec
import numpy as np

from kvreplay.cost.catalogue.names import known_model
from kvreplay.record.exchange import Exchange
from kvreplay.record.hashing import BlockHasher
from kvreplay.record.prompts import SentPrompt, conversation_of, prompts_of
from kvreplay.record.replies import SeenChoice, SeenReply
from kvreplay.trace.limits import BYTES_PER_TOKEN, MAX_TOKENS
from kvreplay.trace.read.content import Tokens, read_tokens
from kvreplay.trace.read.formats.recording import BROKEN, CANCELLED, VERSION

LINE_START = b'{"kvreplay_record":'
_CAPS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
_MOST_CHOICES = 1024
_PACED_BY = 200  # the latest replies, whose pace estimates the length of a cancelled one


class RecordedLine(msgspec.Struct, kw_only=True, omit_defaults=True):
    """Everything that is ever written. docs/recording.md explains each."""

    kvreplay_record: int  # the format's version
    block_size: int
    key: str
    timestamp: int
    input_length: int
    output_length: int
    request_id: str | None = None  # it tells a copy of a line from another choice
    status: str | None = None
    lost: int | None = None
    model: str | None = None
    ids_from: Literal["tokens", "text"] | None = None
    lengths_estimated: bool = False
    ttft_ms: float | None = None
    e2e_ms: float | None = None
    queue_ms: float | None = None
    cached_tokens: int | None = None
    replica: str | None = None
    from_person: bool | None = None
    waits_for_tool: bool | None = None
    has_reasoning: bool = False
    pictures: int | None = None
    picture_tokens: int | None = None
    pictures_start: int | None = None
    pictures_end: int | None = None
    continues: int | None = None
    stored_as: int | None = None
    opening: int | None = None
    reply_mark: int | None = None
    marks: list[int] | None = None
    mark_ends: list[int] | None = None
    reply_ids: list[int] | None = None
    hash_ids: list[int]


def encoded(lines: list[RecordedLine]) -> bytes:
    return msgspec.json.Encoder().encode_lines(lines)


def empty_line(hasher: BlockHasher, epoch_ms: int, **fields: Any) -> RecordedLine:
    nothing: dict[str, Any] = {"input_length": 0, "output_length": 0, "hash_ids": []}
    return RecordedLine(
        kvreplay_record=VERSION,
        block_size=hasher.block_size,
        key=hasher.fingerprint,
        timestamp=epoch_ms,
        **nothing | fields,
    )


class LineMaker:
    def __init__(self, hasher: BlockHasher, replica: str | None) -> None:
        self.hasher, self.replica = hasher, replica
        self._paces_ms: deque[float] = deque(maxlen=_PACED_BY)  # each reply's time a token

    def lines(self, exchange: Exchange, reply: SeenReply) -> list[RecordedLine]:
        """A line for each choice, as an engine runs each as a request of its own."""
        request, hasher = exchange.request(), self.hasher
        prompts, status = prompts_of(exchange.api, request), None
        asked = len(prompts) * min(request.get("n") or 1, _MOST_CHOICES)
        is_cut = not exchange.response_ended and len(reply.choices) < asked
        if reply.has_error or is_cut or not reply.is_finished:
            status = CANCELLED if exchange.client_left and not reply.has_error else BROKEN
        choices = [reply.choices[n] for n in range(asked if status else len(reply.choices))]
        per_prompt, left_over = divmod(len(choices), len(prompts))
        if left_over:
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
        outputs, outputs_are_exact = self._outputs(exchange, request, reply, choices)
        stored_as = (conversation_of(request) or reply.id) if exchange.api == "responses" else None
        name = request.get("model")
        model = known_model(str(name)) or f"model-{hasher.hash(name) % 16**8:08x}"
        lines = []
        for place, (prompt, own, length) in enumerate(zip(prompts, tokens, inputs, strict=True)):
            # All pictures have the same placeholder tokens, so only the text tells them apart.
            exact = own if own is not None and len(own) == length and not prompt.has_media else None
            text = hasher.text(prompt, length, stored_as, inputs_are_exact or not status)
            line = empty_line(
                hasher,
                exchange.arrival_epoch_ms,
                input_length=length,
                status=status,
                model=model,
                ids_from="text" if exact is None else "tokens",
                lengths_estimated=not (inputs_are_exact and outputs_are_exact),
                replica=self.replica,
                from_person=prompt.from_person,
                has_reasoning=reply.has_reasoning,
                continues=hasher.hash(prompt.scope, prompt.history) if prompt.history else None,
                stored_as=hasher.hash(prompt.scope, stored_as) if stored_as else None,
                opening=hasher.hash(prompt.opening) if exchange.api == "responses" else None,
                marks=text.marks,
                mark_ends=text.mark_ends,
                hash_ids=text.block_ids if exact is None else hasher.token_ids(prompt.scope, exact),
            )
            if text.pictures:
                line.pictures = len(text.pictures)
                line.picture_tokens = sum(map(len, text.pictures))
                line.pictures_start = text.pictures[0].start
                line.pictures_end = text.pictures[-1].stop
            lines += [
                self._with_reply(line, prompt, exact, choices[n], outputs[n])
                for n in range(place * per_prompt, (place + 1) * per_prompt)
            ]
        if len(lines) == 1:  # what was observed of several choices together is true of none of them
            _add_observed(lines[0], reply)
            if not status:
                self._paces_ms.append(reply.end_ms / max(outputs[0], 1))
        return lines

    def _outputs(
        self, exchange: Exchange, request: Any, reply: SeenReply, choices: list[SeenChoice]
    ) -> tuple[list[int], bool]:
        if reply.output_tokens is None and not any(c.text_bytes or c.token_ids for c in choices):
            is_stream = exchange.is_stream or bool(request.get("stream"))
            if is_stream or not (exchange.client_left and self._paces_ms):
                return [0] * len(choices), is_stream
            # A reply that was to come whole was generated for as long as the client waited.
            caps = [cap for name in _CAPS if type(cap := request.get(name)) is int and cap > 0]
            tokens = int(exchange.ended_ms / max(float(np.median(self._paces_ms)), 0.1))
            return [min([tokens, *caps])] * len(choices), False
        return _lengths(
            reply.output_tokens,
            [len(choice.token_ids) or None for choice in choices],
            [math.ceil(choice.text_bytes / BYTES_PER_TOKEN) for choice in choices],
        )

    def _with_reply(
        self,
        line: RecordedLine,
        prompt: SentPrompt,
        exact: Tokens | None,
        choice: SeenChoice,
        output: int,
    ) -> RecordedLine:
        line = msgspec.structs.replace(line, output_length=output, request_id=secrets.token_hex(8))
        if exact is not None and len(choice.token_ids) == output:
            said = read_tokens(choice.token_ids)
            line.reply_ids = self.hasher.reply_ids(line.hash_ids, prompt.scope, exact, said)
        if prompt.from_person is not None and line.marks:
            line.reply_mark = self.hasher.mark_after(line.marks[-1], choice.message.piece)
            line.waits_for_tool = bool(choice.message.calls) and not line.status
        return line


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
    line.e2e_ms = round(reply.end_ms, 3) if reply.end_ms else None
    if (queue_ms := reply.milliseconds("queue_time_ms")) is not None:
        line.queue_ms = round(queue_ms, 3)
    if reply.first_token_ms is not None:
        line.ttft_ms = round(reply.first_token_ms, 3)
    if reply.cached_tokens is not None:
        _check_count(reply.cached_tokens)
        line.cached_tokens = reply.cached_tokens


def _check_count(count: Any) -> None:
    if type(count) is not int or not 0 <= count <= MAX_TOKENS:
        raise ValueError("a count that is not a number of tokens")
