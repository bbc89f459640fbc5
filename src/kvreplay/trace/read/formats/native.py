"""Our own Parquet, which `kvreplay convert` writes."""

from kvreplay.trace.read.formats.format import Format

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
