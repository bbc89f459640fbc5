"""Vidur's request files: seconds and lengths, no ids."""

from kvreplay.trace.formats.layout import Format

FORMAT = Format(
    "vidur",
    marks=(("num_prefill_tokens",),),
    names={
        "timestamp": ("arrived_at",),
        "input_length": ("num_prefill_tokens",),
        "output_length": ("num_decode_tokens",),
    },
    time_unit="s",
)
