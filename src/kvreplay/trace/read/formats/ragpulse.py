"""RAGPulse: its `hash_ids` name chunks of any length, whose lengths are in other files."""

from collections.abc import Iterator

from kvreplay.tables.cells import plain_name
from kvreplay.trace.read.formats.format import Format
from kvreplay.trace.read.formats.records import Record
from kvreplay.trace.read.formats.unpacking import Unpacking
from kvreplay.words.notices import notice


def _requests(record: Record, file: Unpacking) -> Iterator[Record]:
    file.warn(notice("ids_name_passages"))
    yield {name: value for name, value in record.items() if plain_name(name) != "hashids"}


RAGPULSE = Format(
    "ragpulse",
    marks=(("session_id", "hash_ids.passages_ids"),),
    time_unit="s",
    turns_extend=False,  # each turn has other passages, ahead of the history
    unpack=_requests,
)
