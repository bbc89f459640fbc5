"""The options that decide how files become a Trace."""

from typing import Annotated

from msgspec import Meta

from kvreplay.config.options import Options, Topic
from kvreplay.errors import UsageError, unknown_name
from kvreplay.trace.limits import MAX_BLOCK_SIZE
from kvreplay.trace.read.formats.format import FIELD_SYNONYMS, FIELDS
from kvreplay.trace.read.formats.table import FORMATS

MODEL_COLUMN = "model"
NS_PER_UNIT = {
    "ns": 1,
    "us": 10**3,
    "ms": 10**6,
    "s": 10**9,
    "min": 60 * 10**9,
    "h": 3600 * 10**9,
    "d": 86400 * 10**9,
}


class TraceOptions(Options, frozen=True, kw_only=True):
    format: Annotated[
        str | None,
        Topic.READING(f"Trace format: {', '.join(FORMATS)}. [default: detected]", "NAME"),
    ] = None
    block_size: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_BLOCK_SIZE)] | None,
        Topic.READING("Tokens that one block id stands for. [default: detected]", "TOKENS"),
    ] = None
    time_unit: Annotated[
        str | None,
        Topic.READING(
            f"Unit of numeric times: {', '.join(NS_PER_UNIT)}. [default: detected]", "UNIT"
        ),
    ] = None
    column: Annotated[
        tuple[str, ...],
        Topic.READING(
            "Read a field from your own column, as in input_length=n_prompt, or from none.",
            "FIELD=NAME",
            keyword="Mapping[str, str]",
        ),
    ] = ()
    prompts: Annotated[
        str | None,
        Topic.READING(
            "Whether a session's rows hold whole prompts or only new tokens.", "whole|new"
        ),
    ] = None
    tokenizer: Annotated[
        str | None,
        Topic.READING(
            "Hub name or tokenizer.json for text. [default: 4 bytes a token]",
            "NAME",
            keyword="PathLike",
        ),
    ] = None
    shared_ids: Annotated[
        bool | None,
        Topic.FILES("Block and session ids mean the same in every file. [default: as they show]"),
    ] = None
    merge: Annotated[
        str | None,
        Topic.FILES(
            "Files with clocks of their own ran at once, or one after another.", "overlay|append"
        ),
    ] = None
    copies: Annotated[
        str | None,
        Topic.FILES(
            "Whether rows or files that are there twice count twice. [default: as they show]",
            "keep|drop",
        ),
    ] = None
    only_prefill: Annotated[
        bool, Topic.READING("Requests that give no output length generate nothing.")
    ] = False
    skip_bad: Annotated[bool, Topic.READING("Skip and count bad rows.")] = False
    rate: Annotated[
        Annotated[float, Meta(ge=1e-6, le=1e9)] | None,
        Topic.READING(
            "Start conversations at random, this many a second. [default: the trace's clock]",
            "PER_S",
        ),
    ] = None
    spread_ties: Annotated[
        bool | None,
        Topic.READING(
            "Spread requests that share a timestamp over the clock's tick. [default: on a coarse "
            "clock]"
        ),
    ] = None
    seed: Annotated[int, Topic.READING("Seed of every random choice.", ge=0, le=2**63 - 1)] = 0
    keep: Annotated[
        tuple[str, ...],
        Topic.CLASSES(
            "Carry one of your own columns to plug-ins and results. Repeatable.", "COLUMN"
        ),
    ] = ()
    where: Annotated[
        tuple[str, ...],
        Topic.READING(
            "Take only the requests with this value, as in model=qwen3-8b. Repeatable.",
            "COLUMN=VALUE",
            keyword="Mapping[str, str]",
        ),
    ] = ()

    def __post_init__(self) -> None:
        self.wanted()
        for kind, value, known in (
            ("--format", self.format, FORMATS),
            ("--time-unit", self.unit, NS_PER_UNIT),
            ("--prompts", self.prompts, ("whole", "new")),
            ("--merge", self.merge, ("overlay", "append")),
            ("--copies", self.copies, ("keep", "drop")),
        ):
            if value is not None and value.lower() not in known:
                raise unknown_name(kind, value, known)
        self.renamed_fields()
        if not all(map(str.strip, self.keep)):
            raise UsageError("--keep: expected the name of a column")

    @property
    def unit(self) -> str | None:
        return None if self.time_unit is None else self.time_unit.lower().replace("µ", "u")

    def wanted(self) -> dict[str, list[str]]:
        """The values of `--where`, by column."""
        values: dict[str, list[str]] = {}
        for pair in self.where:
            column, _, value = (part.strip() for part in pair.partition("="))
            if not (column and value):
                raise UsageError(
                    f"--where: expected COLUMN=VALUE, such as team=search, got {pair!r}"
                )
            name = MODEL_COLUMN if column.lower() == MODEL_COLUMN else column
            values.setdefault(name, []).append(value)
        return values

    def renamed_fields(self) -> dict[str, str]:
        """The user's column for each field that `--column` names."""
        columns: dict[str, str] = {}
        for pair in self.column:
            field, _, name = (part.strip() for part in pair.partition("="))
            if not name:
                raise UsageError(
                    f"--column: expected FIELD=NAME, such as input_length=n_prompt, got {pair!r}"
                )
            known = FIELD_SYNONYMS.get(field.lower(), field.lower())
            if known not in FIELDS:
                raise unknown_name("--column field", field, [*FIELDS, *FIELD_SYNONYMS])
            if columns.setdefault(known, name) != name:
                raise UsageError(f"--column: {field} is given twice")
        return columns
