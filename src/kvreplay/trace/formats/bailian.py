"""Qwen-Bailian: Mooncake's fields with time in seconds, and conversations as trees of chat ids."""

from kvreplay.trace.formats.layout import Format

FORMAT = Format(
    "bailian",
    marks=(("chat_id", "input_length"), ("chat_id", "hash_ids")),
    time_unit="s",
    usual_block_size=16,
)
