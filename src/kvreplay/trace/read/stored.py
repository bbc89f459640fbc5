"""What a converted trace remembers of how it was first read."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

from kvreplay.trace.model import Trace
from kvreplay.trace.read.log import FileLog
from kvreplay.words.notices import UNCODED, Notice, SavedNotice

METADATA_KEY = b"kvreplay"
VERSION = 3
MADE_UP = SavedNotice("arrivals_made_up", "arrivals made up before it was converted")
MADE_UP_KEY = "arrival_made_up"  # in each row of JSONL, which has no other place for it

# The options that make a notice untrue. Others, such as --time-unit, cannot change what was stored.
_ANSWERED_BY = {
    "all_at_once": ("sessions",),
    "arrivals_made_up": ("rate",),
    "block_size_ambiguous": ("block_size",),
    "delay_from_arrival": ("follow_turns",),
    "no_common_clock": ("rate", "sessions"),
}
# Versions 1 and 2 stored only the words of a warning. Those with a code above end like this.
_CODES_BY_ENDING = {
    "(--block-size sets it)": "block_size_ambiguous",
    "--follow-turns waits for the reply": "delay_from_arrival",
    "--rate sets it": "no_common_clock",
}


class StoredFacts(msgspec.Struct, frozen=True):
    """The metadata of our Parquet."""

    version: int
    block_size: int | None = None
    notices: list[SavedNotice] = []
    tags: dict[str, str] = {}  # the column of each


def facts_of(trace: Trace, tags: dict[str, str]) -> bytes:
    lasting = [each.saved() for each in trace.notices if each.group == "trace"]
    lasting += [MADE_UP] if trace.has_notice(MADE_UP.code) else []
    facts = StoredFacts(VERSION, trace.block_size, lasting, tags)
    return json.dumps(msgspec.to_builtins(facts)).encode()


def read_facts(metadata: bytes, file: FileLog) -> StoredFacts:
    try:
        facts = json.loads(metadata)
        if (version := facts["version"]) > VERSION:
            raise file.error(
                f"written in version {version} of kvreplay's Parquet format, and this kvreplay "
                f"reads up to version {VERSION}; upgrade it"
            )
        if version < 3:
            facts["notices"] = list(_migrated(facts.get("warnings", [])))
        return msgspec.convert(facts, StoredFacts)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise file.error("its kvreplay metadata is damaged") from None


def _migrated(warnings: Iterable[object]) -> Iterator[SavedNotice]:
    for words in map(str, warnings):
        codes = [code for ending, code in _CODES_BY_ENDING.items() if words.endswith(ending)]
        if not words.startswith("--"):  # those were about the options of `convert`
            yield SavedNotice(codes[0] if codes else UNCODED, words)
        if codes == ["no_common_clock"]:
            yield MADE_UP


def unanswered(notices: Iterable[Notice], options: Mapping[str, Any]) -> list[Notice]:
    return [each for each in notices if not any(map(options.get, _ANSWERED_BY.get(each.code, ())))]
