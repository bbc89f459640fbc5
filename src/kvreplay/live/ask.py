"""The body of a request, checked. Fields that change neither time nor form are let through."""

from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from kvreplay.live.refusals import Refusal
from kvreplay.trace.limits import MAX_TOKENS

MOST_CHOICES = 1024  # of one request: its prompts times its `n`
_Length = Annotated[int, Meta(ge=1, le=MAX_TOKENS)]


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class TransferParams(msgspec.Struct):
    do_remote_decode: bool | None = None
    do_remote_prefill: bool | None = None
    remote_request_id: str | None = None


class AskFields(msgspec.Struct):
    model: str | None = None
    prompt: str | Annotated[list[Any], Meta(min_length=1)] | None = None
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)] | None = None
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool = True
    add_special_tokens: bool | None = None
    max_tokens: _Length | None = None
    max_completion_tokens: _Length | None = None
    n: Annotated[int, Meta(ge=1, le=MOST_CHOICES)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    kv_transfer_params: TransferParams | None = None
    bootstrap_room: int | None = None


class Ask(NamedTuple):
    is_chat: bool
    fields: AskFields
    body: dict[str, Any]

    @property
    def max_tokens(self) -> int | None:
        return self.fields.max_completion_tokens or self.fields.max_tokens


def read_ask(content: bytes, is_chat: bool) -> Ask:
    try:
        body = msgspec.json.decode(content)
        fields = msgspec.convert(body, AskFields, strict=False)
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise Refusal(f"The body is not a valid request: {error}") from None
    needed = "messages" if is_chat else "prompt"
    if getattr(fields, needed) is None:
        raise Refusal(f"The field `{needed}` is required.", param=needed)
    if is_chat and not all(isinstance(each.get("role"), str) for each in body["messages"]):
        raise Refusal("Each message needs a `role`.", param="messages")
    return Ask(is_chat, fields, body)
