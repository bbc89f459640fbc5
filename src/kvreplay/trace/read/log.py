"""What a reader has to say: notes, warnings, and the rows that it will not take."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from kvreplay.errors import DataError
from kvreplay.tables.notation import Notation
from kvreplay.words.notices import Notice, notice

# A place is a line or row number, plus PER_ITEM × the request's number if a line has several.
PER_ITEM = 2**32


@dataclass
class Tally:
    """Rows left out for one reason, and where the first of them were."""

    count: int = 0
    examples: list[str] = field(default_factory=list)

    def add(self, count: int, example: str) -> None:
        self.count += count
        if len(self.examples) < 3:
            self.examples.append(example)


@dataclass
class Log:
    skip_bad: bool
    notices: dict[Notice, None] = field(default_factory=dict)
    stored: list[Notice] = field(default_factory=list)  # saved with a converted trace
    explanations: dict[str, None] = field(default_factory=dict)
    bad: Tally = field(default_factory=Tally)
    empty: Tally = field(default_factory=Tally)
    left_out: Counter[str] = field(default_factory=Counter)  # requests not to replay, by why
    unreadable: Tally = field(default_factory=Tally)  # observed values, in rows that are kept

    def note(self, assumption: Notice, why: str) -> None:
        """Every report lists the assumption, so keep it to a few words. `inspect` adds why."""
        self.notices[assumption] = None
        self.explain(str(assumption), why)

    def explain(self, finding: str, why: str) -> None:
        """Record a finding that only `inspect` shows."""
        self.explanations[f"{finding}: {why}"] = None

    def warn(self, doubt: Notice) -> None:
        self.notices[doubt] = None

    def skips(self) -> Iterator[Notice]:
        bad, empty, unreadable = self.bad, self.empty, self.unreadable
        if bad.count:
            examples = "; ".join(bad.examples + ["..."] * (bad.count > len(bad.examples)))
            yield notice("skipped_bad_rows", count=bad.count, examples=examples)
        if empty.count:
            yield notice("skipped_empty_prompts", count=empty.count, first=empty.examples[0])
        for why, count in self.left_out.items():
            yield notice("skipped_requests", count=count, why=why)
        if unreadable.count:
            yield notice("skipped_values", count=unreadable.count, first=unreadable.examples[0])


@dataclass
class FileLog:
    """Names places in one source."""

    name: str
    log: Log
    unit: str = "line"
    container: str = ""  # JSON, CSV, Parquet or Arrow, once the file is open
    notation: Notation = field(default_factory=Notation)

    def where(self, place: int) -> str:
        return f"{self.name}, {self.within(place)}"

    def within(self, place: int) -> str:
        item, line = divmod(int(place), PER_ITEM)
        return f"{self.unit} {line}" + (f", request {item}" if item else "")

    def error(self, cause: str, place: int | None = None) -> DataError:
        """A fault that skipping rows cannot mend."""
        return DataError(f"{self.name if place is None else self.where(place)}: {cause}")

    def reject(self, place: int, cause: str, count: int = 1) -> None:
        """Stop at a bad row, or count it, and `count - 1` more like it, as skipped."""
        if not self.log.skip_bad:
            raise self.error(f"{cause} (--skip-bad skips such rows)", place)
        self.log.bad.add(count, f"{self.where(place)}: {cause}")

    def reject_all(self, faults: list[tuple[int, str]]) -> None:
        """Reject each pair of place and cause, in the file's order."""
        for place, cause in sorted(faults, key=lambda fault: divmod(fault[0], PER_ITEM)[::-1]):
            self.reject(place, cause)
