"""The files that `validate` and `calibrate` read, told apart by their content."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kvreplay.analysis.calibration.measurement import Measurement
from kvreplay.analysis.calibration.measurement_rows import from_csv
from kvreplay.analysis.calibration.options import BenchOptions
from kvreplay.analysis.calibration.result_files import from_result, read_results
from kvreplay.errors import DataError, UsageError
from kvreplay.files import convert_fields
from kvreplay.options import flag
from kvreplay.probe.result import PROBE_FILE_VERSION, Probe
from kvreplay.tables.streams import is_json
from kvreplay.tables.table import open_text


class Inputs(NamedTuple):
    rows: list[Measurement]
    probes: list[Probe]
    warnings: list[str]


def read_inputs(
    paths: Sequence[str | os.PathLike[str]], options: BenchOptions | None = None
) -> Inputs:
    options = options or BenchOptions()
    inputs, used = Inputs([], [], []), set()
    for path in map(Path, paths):
        with open_text(path) as text:
            if text.head.strip() and is_json(text):
                content = b"".join(text.pieces()).decode(errors="replace")
                read, results = [], read_results(path, content)
            else:
                read, results = [from_csv(text)], []
        if not (read or results):
            raise DataError(f"{path}: it holds no results")
        for place, result in results:
            if result.get("format") == "kvreplay-probe":
                probe = convert_fields(result, Probe, PROBE_FILE_VERSION, path, "probe")
                inputs.probes.append(probe)
                used.add("gpu")
            else:
                read.append(from_result(place, result, options))
                used.update(options.__struct_fields__)
        for rows, warnings in read:
            inputs.rows.extend(rows)
            inputs.warnings.extend(warnings)
    defaults = BenchOptions().to_dict()
    given = [name for name, value in options.to_dict().items() if value != defaults[name]]
    if unused := [flag(name) for name in given if name not in used]:
        raise UsageError(
            f"{', '.join(unused)}: only for a benchmark's JSON; a CSV row names its own deployment"
        )
    return inputs
