"""Prompts and replies as plain text, as in LMCache's agent traces."""

from kvreplay.trace.formats.layout import Format

FORMAT = Format(
    "lmcache",
    marks=(("input", "output"), ("text",)),
    names={"text": ("input", "text"), "output_text": ("output", "output_text")},
    time_unit="us",
    global_ids=True,
)
