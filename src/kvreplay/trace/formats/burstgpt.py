"""BurstGPT: seconds and lengths, no ids. A failed request has 0 tokens."""

from kvreplay.trace.formats.layout import Format

FORMAT = Format(
    "burstgpt",
    marks=(("Request tokens",),),
    names={"input_length": ("Request tokens",), "output_length": ("Response tokens",)},
    time_unit="s",
)
