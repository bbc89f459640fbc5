"""Baseten's Parquet exports."""

from kvreplay.trace.formats.layout import Format

FORMAT = Format(
    "baseten",
    marks=(("timestamp_start_unix_ms",),),
    names={
        "timestamp": ("timestamp_start_unix_ms",),
        "hash_ids": ("total_hashes",),
        "session_id": ("provided_session_id",),
        "duration": ("duration_e2e_ms",),
    },
    time_unit="ms",
)
