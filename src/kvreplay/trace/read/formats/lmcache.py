"""Prompts and replies as plain text, as in LMCache's agent traces."""

from kvreplay.trace.read.formats.format import Format

LMCACHE = Format(
    "lmcache",
    marks=(("input", "output"), ("input", "timestamp"), ("input", "session_id")),
    unless=("hash_ids",),
    names={"text": ("input",), "output_text": ("output",)},
    time_unit="us",
    from_epoch=True,
)
