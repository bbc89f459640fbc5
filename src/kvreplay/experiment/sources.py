"""What a command is given to read, as the trace of one model's requests."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kvreplay.cost.catalogue.names import adapter_of, known_model
from kvreplay.experiment.experiment import LoadSettings
from kvreplay.progress import Progress
from kvreplay.trace.model import Trace
from kvreplay.trace.options import MODEL_COLUMN
from kvreplay.trace.read.picking import UNNAMED, model_labels, picked
from kvreplay.trace.read.pipeline import load_trace
from kvreplay.trace.read.stored import unanswered
from kvreplay.trace.tree.blocks import parted
from kvreplay.words.notices import notice


@dataclass(frozen=True)
class ReadSource:
    """Files that have been read already, by the options in force."""

    trace: Trace
    names: list[str]
    is_given: bool  # it was a Trace to begin with
    models: Sequence[str] = ()  # given: only the requests that name these, which one model serves

    def requests(self) -> Trace:
        if not self.models:
            return self.trace
        notices = tuple(each for each in self.trace.notices if each.code != "several_models")
        # Whether names that --serve-as joins are adapters, or only other names, is unknown.
        if (count := len({known_model(n) or n for n in self.models if n != UNNAMED})) > 1:
            notices += (notice("several_models", count=count),)
        return picked(replace(self.trace, notices=notices), {MODEL_COLUMN: list(self.models)})


def source_names(source: Any) -> list[str]:
    """The paths as given; none for a table or a trace that was read before."""
    if isinstance(source, ReadSource):
        return source.names
    sources = source if isinstance(source, list | tuple) else [source]
    return [os.fspath(each) for each in sources if isinstance(each, str | os.PathLike)]


def read_source(source: Any, load: LoadSettings, progress: Progress) -> Trace:
    is_read = isinstance(source, ReadSource)
    trace = source.requests() if is_read else load_trace(source, load.reading, progress)
    trace = _with_adapters_apart(trace)
    return replace(trace, notices=tuple(unanswered(trace.notices, vars(load))))


def adapters(trace: Trace) -> dict[int, str]:
    """The adapters that requests name after their model, by the code of the whole name."""
    names = {code: name for code, name in model_labels(trace).items() if ":" in name}
    return {code: adapter for code, name in names.items() if (adapter := adapter_of(name))}


def _with_adapters_apart(trace: Trace) -> Trace:
    if trace.block_size is None or not (named := adapters(trace)):
        return trace
    codes, kinds = trace.models().codes, sorted({*named.values()})
    owner = np.zeros(codes.max() + 1, np.int64)
    owner[list(named)] = [1 + kinds.index(each) for each in named.values()]
    return parted(trace, owner[codes])
