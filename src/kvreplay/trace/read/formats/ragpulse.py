"""RAGPulse: its `hash_ids` name chunks of any length, whose lengths are in other files."""

from collections.abc import Iterator

from kvreplay.tables.cells import plain_name
from kvreplay.trace.read.formats.format import Format, Record
from kvreplay.trace.read.formats.unpacking import Unpacking


def _requests(record: Record, file: Unpacking) -> Iterator[Record]:
    file.warn("RAGPulse's hash_ids name passages, not blocks, so the hit rate is unknown")
    yield {name: value for name, value in record.items() if plain_name(name) != "hashids"}


RAGPULSE = Format(
    "ragpulse",
    marks=(("session_id", "hash_ids.passages_ids"),),
    time_unit="s",
    turns_extend=False,  # each turn has other passages, ahead of the history
    unpack=_requests,
)
