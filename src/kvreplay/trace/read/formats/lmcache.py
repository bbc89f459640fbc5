"""LMCache's agent traces and its lookup log, and other prompts and replies as plain text."""

from kvreplay.trace.read.formats.format import Format

TEXT = Format(
    "text",
    marks=(("input", "output"), ("input", "timestamp"), ("input", "session_id")),
    unless=("hash_ids",),
    names={"text": ("input",), "output_text": ("output",)},
)

LMCACHE = TEXT._replace(
    name="lmcache",
    marks=(("timestamp", "input", "output", "session_id"),),
    time_unit="us",
    from_epoch=True,
)

# --lookup-hash-log-dir: each prompt's chunks, and no output.
LMCACHE_HASHES = Format(
    "lmcache-hashes",
    marks=(("chunk_hashes", "seq_len"),),
    names={
        "input_length": ("seq_len",),
        "hash_ids": ("chunk_hashes",),
        "block_size": ("chunk_size",),
        "model": ("model_name",),
    },
    time_unit="s",
    global_ids=True,
)
