"""LMCache's lookup log (`--lookup-hash-log-dir`): each prompt's chunks, and no output."""

from collections.abc import Iterator

from kvreplay.trace.read.formats.format import Format, Record, member
from kvreplay.trace.read.formats.unpacking import Unpacking
from kvreplay.words.notices import notice


def _requests(record: Record, file: Unpacking) -> Iterator[Record]:
    if (output := member(record, "output_length")) is None and "output_length" not in file.renamed:
        file.warn(notice("lmcache_has_no_outputs"))
    yield record | {"output_length": output or 0}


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
    unpack=_requests,
)
