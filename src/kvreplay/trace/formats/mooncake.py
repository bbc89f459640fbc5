"""Mooncake: timestamp (ms), input_length, output_length and hash_ids."""

from kvreplay.trace.formats.layout import Format

FORMAT = Format(
    "mooncake",
    marks=(("input_length",),),
    time_unit="ms",
    usual_block_size=512,
    whole_prompts=False,  # with a session_id it is AIPerf's
)
