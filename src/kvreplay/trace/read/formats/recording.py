"""What `kvreplay record` writes. Version 1 had only finished requests, and no marks or replies."""

from kvreplay.trace.read.formats.format import Format

VERSION = 2
# The statuses of a request that caused work but did not finish, and of a line that counts losses.
CANCELLED, BROKEN, LOST = "cancelled", "broken", "lost"
_OWN = ("kvreplay_record", "key", "lost", "ids_from", "has_reasoning", "continues", "stored_as")
_MORE = ("reply_mark", "opening", "marks", "mark_ends", "reply_ids", "lengths_estimated")

RECORDING = Format(
    "recording",
    marks=(("kvreplay_record", "input_length"),),
    names={name: (name,) for name in (*_OWN, *_MORE)},
    time_unit="ms",
    global_ids=True,
)
