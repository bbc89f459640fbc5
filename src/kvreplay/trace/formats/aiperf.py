"""AIPerf: Mooncake's fields with sessions, whose later turns may give a delay and no time."""

from kvreplay.trace.formats.layout import Format

FORMAT = Format(
    "aiperf",
    marks=(
        ("input_length", "session_id"),
        ("input_length", "delay"),
        ("input_length", "delay_ms"),
        ("input_tokens",),
        ("text_input",),
    ),
    names={"text": ("text_input",)},
    time_unit="ms",
    usual_block_size=512,
    whole_prompts=False,
)
