"""Mooncake's fields, and the formats that add to them or rename them."""

from kvreplay.trace.read.formats.format import Format

# Mooncake: timestamp (ms), input_length, output_length and hash_ids.
MOONCAKE = Format(
    "mooncake",
    marks=(("input_length",),),
    time_unit="ms",
    usual_block_size=512,
    prompts=None,  # with a session_id it is AIPerf's
)

# Qwen-Bailian: Mooncake's fields with time in seconds, and conversations as trees of chat ids.
BAILIAN = Format(
    "bailian",
    marks=(("chat_id", "input_length"), ("chat_id", "hash_ids"), ("parent_chat_id", "hash_ids")),
    time_unit="s",
    usual_block_size=16,
)

# AIPerf: Mooncake's fields with sessions, whose later turns may give a delay and no time.
AIPERF = Format(
    "aiperf",
    marks=(
        ("input_length", "session_id"),
        ("input_length", "delay"),
        ("input_length", "delay_ms"),
        *(("input_tokens", name) for name in ("hash_ids", "created_time", "delay", "delay_ms")),
        ("text_input",),
    ),
    names={"text": ("text_input",)},
    time_unit="ms",
    usual_block_size=512,
    prompts=None,
)

# What `convert --for aiperf` writes of sessions, whose rows say that they hold only new tokens.
NEW_TOKENS_KEY = "turns_are_new_tokens"
AIPERF_TURNS = AIPERF._replace(name="aiperf-turns", marks=((NEW_TOKENS_KEY,),), prompts="new")

# Baseten's Parquet exports.
BASETEN = Format(
    "baseten",
    marks=(("timestamp_start_unix_ms",),),
    names={
        "timestamp": ("timestamp_start_unix_ms",),
        "hash_ids": ("total_hashes",),
        "session_id": ("provided_session_id",),
        "ttft_ms": ("duration_ttft_ms",),
        "e2e_ms": ("duration_e2e_ms",),
        "cached_tokens": ("cached_tokens_reference",),
    },
    time_unit="ms",
)

# Any other table, with its columns named by `--column`.
CUSTOM = Format("custom", marks=(), usual_block_size=512)
