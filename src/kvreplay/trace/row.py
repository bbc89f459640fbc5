"""A Mooncake or Bailian row, as our schema describes it and as we write it."""

from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType

from kvreplay.trace.limits import MAX_BLOCK_SIZE, MAX_TOKENS

Tokens = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]


class TraceRow(Struct, kw_only=True, gc=False):
    """One request: a line of a JSONL trace. Other keys are allowed, and ignored."""

    chat_id: Annotated[
        int | str | UnsetType, Meta(description="Names this request, and makes the row Bailian's.")
    ] = UNSET
    parent_chat_id: Annotated[
        int | str | UnsetType, Meta(description="The request that this one follows; -1 for none.")
    ] = UNSET
    timestamp: Annotated[
        float | str,
        Meta(description="Arrival: milliseconds, or seconds in a row with a chat_id; or a date."),
    ]
    input_length: Annotated[Tokens, Meta(description="Tokens in the whole prompt.")]
    output_length: Annotated[Tokens, Meta(description="Tokens generated.")]
    type: Annotated[str | UnsetType, Meta(description="The kind of traffic. Not used.")] = UNSET
    turn: Annotated[int | UnsetType, Meta(description="Counts from 1. Not used.")] = UNSET
    session_id: Annotated[int | str | UnsetType, Meta(description="Names the conversation.")] = (
        UNSET
    )
    block_size: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_BLOCK_SIZE)] | UnsetType,
        Meta(description="Tokens that one id stands for; inferred if absent."),
    ] = UNSET
    hash_ids: Annotated[
        list[int | str] | UnsetType,
        Meta(description="An id for each block of the prompt; a partial last block may have one."),
    ] = UNSET
