"""What `kvreplay convert` writes: our own Parquet, and JSONL with its conversations."""

from kvreplay.trace.read.formats.format import Format
from kvreplay.trace.read.formats.mooncake import MOONCAKE

NATIVE = Format(
    "kvreplay",
    marks=(("arrival_ns", "input_length", "previous_turn"),),
    names={
        "timestamp": ("arrival_ns",),
        "session_id": ("conversation",),
        "chat_id": ("request",),
        "parent_chat_id": ("previous_turn",),
        "delay": ("think_ns",),
        "repeated_by": ("reply_repeated_by",),
        "repeated_tokens": ("reply_repeated_tokens",),
    },
    time_unit="ns",
    turns_extend=False,  # `convert` has already assumed what could be
    states_waits=True,
)

# Mooncake's rows with those columns, under names that other tools pass over.
NATIVE_JSONL = MOONCAKE._replace(
    name="kvreplay-jsonl",
    marks=(("timestamp", "input_length", "request", "conversation", "previous_turn"),),
    names={**NATIVE.names, "timestamp": ()},
    prompts="whole",
    turns_extend=False,
    states_waits=True,
)
