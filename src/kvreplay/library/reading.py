"""`kvreplay.read_trace`."""

from typing import Any, Unpack

from kvreplay.config.options import known_options
from kvreplay.library.keywords import TraceKeywords
from kvreplay.trace.model import Trace
from kvreplay.trace.options import TraceOptions
from kvreplay.trace.read.pipeline import load_trace


def read_trace(source: Any, **options: Unpack[TraceKeywords]) -> Trace:
    """Read requests into a `Trace`, which can be run many times.

    `source` is a file, a directory, a glob, `"-"` for standard input, a list of those, a polars or
    Arrow table, or a list of dicts. The options are the command line's, with `_` for `-`: `format`,
    `block_size`, `time_unit`, `column`, `keep`, `prompts`, `tokenizer`, `shared_ids`, `merge`,
    `copies`, `only_prefill`, `skip_bad`, `rate`, `spread_ties`, `where` and `seed`. Raises
    `DataError` for a bad file and `UsageError` for a bad option.
    """
    return load_trace(source, TraceOptions.take(known_options(options, TraceOptions))).in_64_bits()
