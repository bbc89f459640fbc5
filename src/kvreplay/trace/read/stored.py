"""What a converted trace remembers of how it was first read."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

from kvreplay.trace.hidden_clock import hidden
from kvreplay.trace.model import DATES, RELATIVE, Trace
from kvreplay.trace.read.log import FileLog
from kvreplay.words.notices import UNCODED, Notice, SavedNotice, notice

METADATA_KEY = b"kvreplay"
VERSION = 4
MADE_UP = SavedNotice("arrivals_made_up", "arrivals made up before it was converted")
ONLY_PREFILL = SavedNotice("only_prefill", "prefill only")
BY_DELAYS = SavedNotice("delay_from_arrival", "turns timed by their delays")
# Keys in each row of converted JSONL, which has no metadata.
MADE_UP_KEY, IN_MS_KEY = "arrival_made_up", "timestamp_in_ms"

_OWN_LOAD = ("rate", "sessions", "clients")
# The options, of reading or of the load, that make a notice untrue.
_ANSWERED_BY = {
    "all_at_once": ("sessions", "clients"),
    "block_size_ambiguous": ("block_size",),
    "clock_too_coarse": (*_OWN_LOAD, "spread_ties", "time_unit"),
    "clocks_unknown": _OWN_LOAD,
    "converted_unit_unknown": ("time_unit", "clients"),
    "implausible_pace": ("clients",),
    "no_common_clock": _OWN_LOAD,
    "outputs_unknown": ("only_prefill",),
    "time_unit_unknown": ("clients",),
    "times_not_read": _OWN_LOAD,
    "turn_gaps_unknown": _OWN_LOAD,
}
# --rate replaces the conversations' starts, but the gaps within them keep their unit.
_OF_THE_UNIT = ("implausible_pace", "time_unit_unknown")
# The notices that our Parquet can leave open. Others, such as a unit, are fixed by what is stored.
ANSWERED_LATER = ("no_common_clock", "outputs_unknown", "turn_gaps_unknown")
# Versions 1 and 2 stored only the words of a warning. Those with a code above end like this.
_CODES_BY_ENDING = {
    "(--block-size sets it)": "block_size_ambiguous",
    "--follow-turns waits for the reply": "delay_from_arrival",
    "--rate sets it": "no_common_clock",
}
_GUESSED_UNIT = re.compile(r"^the timestamps are taken as |; if it counts \w+, give --time-unit")


class StoredFacts(msgspec.Struct, frozen=True):
    """The metadata of our Parquet."""

    version: int
    block_size: int | None = None
    notices: list[SavedNotice] = []
    tags: dict[str, str] = {}  # the column of each
    clock: str = RELATIVE
    start_ns: int = 0  # of the first arrival, on that clock


def facts_of(trace: Trace, tags: dict[str, str]) -> bytes:
    lasting = [each.saved() for each in trace.notices if each.group in ("trace", "unknown")]
    lasting += [each for each in (MADE_UP, ONLY_PREFILL, BY_DELAYS) if trace.has_notice(each.code)]
    start = trace.start and (hidden(trace.start) if trace.start.clock == DATES else trace.start)
    facts = StoredFacts(VERSION, trace.block_size, lasting, tags, *start or (RELATIVE, 0))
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
        if _GUESSED_UNIT.search(words):
            yield notice("converted_unit_unknown").saved()
        elif codes == ["no_common_clock"]:
            yield from (notice("no_common_clock").saved(), MADE_UP)
        elif codes == [BY_DELAYS.code]:
            yield BY_DELAYS
        elif not words.startswith("--"):  # those were about the options of `convert`
            yield SavedNotice(codes[0] if codes else UNCODED, words)


def unanswered(
    notices: Iterable[Notice], options: Mapping[str, Any], has_turns: bool = True
) -> list[Notice]:
    answers = _ANSWERED_BY | ({} if has_turns else dict.fromkeys(_OF_THE_UNIT, ("rate", "clients")))
    return [each for each in notices if not any(map(options.get, answers.get(each.code, ())))]
