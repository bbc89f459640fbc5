"""The files that `validate` and `calibrate` read, told apart by their content."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from kvreplay.config.options import known_options, option_names
from kvreplay.errors import DataError, KvreplayError, UnknownFormatError, UsageError
from kvreplay.experiment.options import RUN_OPTIONS
from kvreplay.files.fields import convert_fields
from kvreplay.fit.calibration.measurement import Measurement
from kvreplay.fit.calibration.measurement_rows import from_csv
from kvreplay.fit.calibration.options import BenchOptions
from kvreplay.fit.calibration.result_files import from_result, read_results
from kvreplay.fit.compare.log import ServedLog, UntoldDeploymentError
from kvreplay.fit.compare.options import SentOptions
from kvreplay.probe.result import PROBE_FILE_VERSION, Probe
from kvreplay.progress import Progress, ignore_progress
from kvreplay.tables.streams import is_json
from kvreplay.tables.table import open_text
from kvreplay.words.formatting import flag
from kvreplay.words.notices import Notice, notice

_RUN_NAMES = option_names(SentOptions, *RUN_OPTIONS)
# Near the start of measurements, and of few logs.
_JSON_MARK = re.compile(rb'"(?:completed|total_input_tokens|server_info)"\s*:|"kvreplay-probe"')
_CSV_MARK = re.compile(rb"(?i)(?:ttft|tpot|e2e)[ _-]?(?:mean|p\d\d)|out.?tok.?s.?per.?gpu")

_Path: TypeAlias = str | os.PathLike[str]
_Add: TypeAlias = Callable[[_Path], None]


class Inputs(NamedTuple):
    rows: list[Measurement]
    probes: list[Probe]
    logs: list[ServedLog]
    warnings: list[Notice]


def read_inputs(
    paths: Sequence[_Path],
    options: Mapping[str, Any] | None = None,
    cost: str | None = None,
    progress: Progress = ignore_progress,
) -> Inputs:
    """`options` are `BenchOptions` and, for a log, those of `run`. Each log is simulated apart."""
    options = known_options(options or {}, BenchOptions, SentOptions, *RUN_OPTIONS)
    given = {name: value for name, value in options.items() if value is not None}
    inputs, used = Inputs([], [], [], []), set[str]()
    of_run = {name: value for name, value in given.items() if name in _RUN_NAMES} | {"cost": cost}

    def add_measurements(path: _Path) -> None:
        used.update(_read_measurements(Path(path), BenchOptions.take(given), inputs))

    def add_log(path: _Path) -> None:
        inputs.logs.append(log := ServedLog(path, of_run, progress, needs_times=True))
        inputs.warnings.extend(log.notices)

    for path in paths:
        if "sent" in given:
            add_log(path)
            continue
        read = _measurements_first if _has_measurements(path) else _log_first
        read(path, add_measurements, add_log)
    if inputs.logs:
        if inputs.rows and (own := [flag(name) for name in given if name not in used]):
            inputs.warnings.append(notice("only_logs_take", flags=", ".join(own)))
        used |= _RUN_NAMES
    if unused := [name for name in given if name not in used]:
        names_of = {"a benchmark's JSON": option_names(BenchOptions), "a log": _RUN_NAMES}
        takers = [kind for kind, names in names_of.items() if unused[0] in names]
        why = "; a CSV row names its own deployment" if inputs.rows and not used else ""
        raise UsageError(f"{flag(unused[0])}: only for {' or '.join(takers)}{why}")
    inputs.warnings[:] = dict.fromkeys(inputs.warnings)
    return inputs


def _measurements_first(path: _Path, add_measurements: _Add, add_log: _Add) -> None:
    """A log may have a column of the same name. If it is neither, the first error stands."""
    try:
        add_measurements(path)
    except DataError as as_measurements:
        try:
            add_log(path)
        except UntoldDeploymentError:
            raise
        except KvreplayError:
            raise as_measurements from None


def _log_first(path: _Path, add_measurements: _Add, add_log: _Add) -> None:
    """A file in no format of trace may hold measurements whose start does not show it."""
    try:
        add_log(path)
    except UnknownFormatError as as_log:
        if not os.path.isfile(path):
            raise
        try:
            add_measurements(path)
        except DataError as as_measurements:
            raise DataError(f"{as_measurements}. Nor is it a log: {as_log}") from None


def _has_measurements(path: _Path) -> bool:
    """True for measurements, empty files and pipes. A log may be a folder, a pattern or Parquet."""
    if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
        return True  # a pipe can be read only once
    with suppress(DataError), open_text(Path(path)) as text:
        if not text.head.strip():
            return True
        return bool((_JSON_MARK if is_json(text) else _CSV_MARK).search(text.head))
    return False


def _read_measurements(path: Path, options: BenchOptions, inputs: Inputs) -> set[str]:
    """Add a file's measurements to `inputs`, and return the options that they use."""
    with open_text(path) as text:
        if text.head.strip() and is_json(text):
            content = b"".join(text.pieces()).decode(errors="replace")
            read, results = [], read_results(path, content)
        else:
            read, results = [from_csv(text)], iter(())
    used: set[str] = set()
    for place, result in results:
        if result.get("format") == "kvreplay-probe":
            inputs.probes.append(convert_fields(result, Probe, PROBE_FILE_VERSION, path, "probe"))
            used.add("gpu")
        else:
            read.append(from_result(place, result, options))
            used.update(options.__struct_fields__)
    if not (read or used):
        raise DataError(f"{path}: it holds no results")
    for rows, warnings in read:
        inputs.rows.extend(rows)
        inputs.warnings.extend(warnings)
    return used
