"""The files that `validate` and `calibrate` read, told apart by their content."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from kvreplay.analysis.calibration.measurement import Measurement
from kvreplay.analysis.calibration.measurement_rows import from_csv
from kvreplay.analysis.calibration.options import BenchOptions
from kvreplay.analysis.calibration.result_files import from_result, read_results
from kvreplay.analysis.compare.log import ServedLog
from kvreplay.errors import DataError, KvreplayError, UnknownFormatError, UsageError
from kvreplay.files import convert_fields
from kvreplay.options import flag, known_options, option_names
from kvreplay.probe.result import PROBE_FILE_VERSION, Probe
from kvreplay.progress import Progress, ignore_progress
from kvreplay.scenario.options import RUN_OPTIONS
from kvreplay.tables.streams import is_json
from kvreplay.tables.table import open_text

_RUN_NAMES = option_names(*RUN_OPTIONS)
# Near the start of measurements, and of few logs.
_JSON_MARK = re.compile(rb'"(?:completed|total_input_tokens|server_info)"\s*:|"kvreplay-probe"')
_CSV_MARK = re.compile(rb"(?i)(?:ttft|tpot|e2e)[ _-]?(?:mean|p\d\d)|out.?tok.?s.?per.?gpu")


class Inputs(NamedTuple):
    rows: list[Measurement]
    probes: list[Probe]
    logs: list[ServedLog]
    warnings: list[str]


def read_inputs(
    paths: Sequence[str | os.PathLike[str]],
    options: Mapping[str, Any] | None = None,
    cost: str | None = None,
    progress: Progress = ignore_progress,
) -> Inputs:
    """`options` are `BenchOptions` and, for a log, those of `run`. Each log is simulated apart."""
    options = known_options(options or {}, BenchOptions, *RUN_OPTIONS)
    given = {name: value for name, value in options.items() if value is not None}
    inputs, used = Inputs([], [], [], []), set()
    of_run = {name: value for name, value in given.items() if name in _RUN_NAMES} | {"cost": cost}
    for path in paths:
        fault = None
        if _has_measurements(path):
            try:
                used |= _read_measurements(Path(path), BenchOptions.take(given), inputs)
                continue
            except DataError as error:
                fault = error  # unless it is a log with a column of the same name
        try:
            inputs.logs.append(ServedLog(path, of_run, progress))
        except KvreplayError as as_log:
            if fault or not (isinstance(as_log, UnknownFormatError) and os.path.isfile(path)):
                raise fault or as_log from None
            try:
                used |= _read_measurements(Path(path), BenchOptions.take(given), inputs)
            except DataError as error:
                raise DataError(f"{error}. Nor is it a log: {as_log}") from None
        else:
            inputs.warnings.extend(inputs.logs[-1].warnings)
    if inputs.logs:
        if inputs.rows and (own := [flag(name) for name in given if name not in used]):
            inputs.warnings.append(f"only the logs take {', '.join(own)}, not the measurements")
        used |= _RUN_NAMES
    if unused := [name for name in given if name not in used]:
        takers = ["a benchmark's JSON"] * (unused[0] in BenchOptions.__struct_fields__)
        takers += ["a log"] * (unused[0] in _RUN_NAMES)
        why = "; a CSV row names its own deployment" if inputs.rows and not used else ""
        raise UsageError(f"{flag(unused[0])}: only for {' or '.join(takers)}{why}")
    inputs.warnings[:] = dict.fromkeys(inputs.warnings)
    return inputs


def _has_measurements(path: str | os.PathLike[str]) -> bool:
    """Or nothing at all. A log may also be a directory, a pattern or Parquet."""
    if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
        return True  # a pipe can be read only once
    with suppress(DataError), open_text(Path(path)) as text:
        if not text.head.strip():
            return True
        return bool((_JSON_MARK if is_json(text) else _CSV_MARK).search(text.head))
    return False


def _read_measurements(path: Path, options: BenchOptions, inputs: Inputs) -> set[str]:
    """Adds them to `inputs`, and gives the options that they take."""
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
