"""Traces of times and lengths, with no prompts and no block ids."""

from kvreplay.trace.read.formats.format import Format
from kvreplay.trace.read.formats.usage import USAGE_NAMES

# The Azure LLM inference traces: dates and lengths, no ids.
AZURE = Format(
    "azure",
    marks=(("ContextTokens",),),
    names={"input_length": ("ContextTokens",), "output_length": ("GeneratedTokens",)},
)

# Vidur's request files: seconds and lengths, no ids.
VIDUR = Format(
    "vidur",
    marks=(("num_prefill_tokens",),),
    names={
        "timestamp": ("arrived_at",),
        "input_length": ("num_prefill_tokens",),
        "output_length": ("num_decode_tokens",),
    },
    time_unit="s",
)

# BurstGPT: seconds and lengths, no ids. A failed request has 0 tokens.
BURSTGPT = Format(
    "burstgpt",
    marks=(("Request tokens",),),
    names={
        "input_length": ("Request tokens",),
        "output_length": ("Response tokens",),
        "e2e_ms": ("Elapsed time",),
    },
    span_units={"Elapsed time": "s"},
    time_unit="s",
)

# Any table that has a provider's names for its counts. Nothing says what its numeric times count.
USAGE = Format(
    "usage",
    marks=tuple(
        (place + name,)
        for place in ("", "usage.", "usageMetadata.")
        for name in USAGE_NAMES["input_length"]
    ),
    names={"request_id": ("request_id", "id")},
    usual_block_size=512,
    prompts=None,
)
