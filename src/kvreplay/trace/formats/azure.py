"""The Azure LLM inference traces: dates and lengths, no ids."""

from kvreplay.trace.formats.layout import Format

FORMAT = Format(
    "azure",
    marks=(("ContextTokens",),),
    names={"input_length": ("ContextTokens",), "output_length": ("GeneratedTokens",)},
)
