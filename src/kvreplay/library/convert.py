"""Any trace, or a load made from it, as our Parquet, as JSONL, or as a load generator reads it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import structs

from kvreplay.errors import UsageError
from kvreplay.experiment.options import ReplayOptions, ServingOptions
from kvreplay.experiment.resolve import load_settings
from kvreplay.experiment.sources import read_source
from kvreplay.experiment.traffic import Traffic
from kvreplay.launch.checkpoint import listed_checkpoints
from kvreplay.launch.generators import ExportedLoad
from kvreplay.progress import Progress, ignore_progress
from kvreplay.trace.model import NONE, Trace
from kvreplay.trace.options import TraceOptions
from kvreplay.trace.read.stored import ANSWERED_LATER
from kvreplay.trace.tools.convert import check_out, chosen, is_parquet, regroup
from kvreplay.trace.tools.options import ConvertOptions
from kvreplay.trace.tools.replayable import (
    in_sessions,
    replayable_lines,
    sent_block_size,
    session_turns,
)
from kvreplay.trace.tools.write import mooncake_lines, write_lines, write_parquet
from kvreplay.words.notices import notice

_USUAL_URL = "http://127.0.0.1:8000"


class Converted(NamedTuple):
    trace: Trace
    command: str = ""  # that sends it


def convert(
    paths: Sequence[str],
    out: str,
    reading: TraceOptions,
    options: ConvertOptions,
    load: Mapping[str, Any],
    progress: Progress = ignore_progress,
    force: bool = False,
) -> Converted:
    """Writes `out`, in the format that its name says. `load` has some options of `run`."""
    check_out(paths, out)
    if options.for_ and not out.lower().endswith(".jsonl"):
        raise UsageError(f"--for {options.for_} reads a plain .jsonl file; give one as --out")
    replay = ReplayOptions.take(load)
    if not options.for_ and replay == ReplayOptions():
        # Whoever reads the output spreads its ties, and can choose not to.
        reading = structs.replace(reading, spread_ties=bool(reading.spread_ties))
    settings = load_settings(replay, ServingOptions.take(load), reading)
    trace = read_source(paths, settings, progress)
    # What is converted must not seem surer than it was.
    trace.require_load(apart_from=ANSWERED_LATER if is_parquet(out) else ())
    traffic = Traffic(trace, settings)
    trace = chosen(traffic.as_sent(), options, reading.seed)
    if options.regroup is not None:
        trace = regroup(trace, options.regroup)
    if options.for_:
        return _export(trace, out, options.for_.lower(), options.model, traffic.clients_wait, force)
    if is_parquet(out):
        write_parquet(trace, out, force)
    else:
        write_lines(mooncake_lines(trace), out, force)
    return Converted(trace)


def _export(
    trace: Trace, out: str, generator: str, model: str | None, clients_wait: bool, force: bool
) -> Converted:
    has_sessions = clients_wait and generator == "aiperf"
    is_turn = session_turns(trace) & has_sessions
    write_lines(replayable_lines(in_sessions(trace, is_turn), has_sessions), out, force)
    if clients_wait and (by_clock := int(((trace.previous_turn != NONE) & ~is_turn).sum())):
        why = (
            "they share prompts in ways that AIPerf's sessions cannot"
            if has_sessions
            else "it has no sessions"
        )
        trace = trace.noting(notice("turns_by_clock", count=by_clock, why=why))
    reply_tokens = int(trace.output_tokens[trace.previous_turn[is_turn]].sum())
    if reply_tokens and trace.repeated_by is None:
        part = reply_tokens / int(trace.input_tokens.sum())
        trace = trace.noting(notice("sessions_hit_replies", part=part))
    known = listed_checkpoints().get(model or "")
    exported = ExportedLoad(out, len(trace), sent_block_size(trace), has_sessions)
    name = known.name if known else model or "MODEL"
    return Converted(trace, exported.command(generator, name, _USUAL_URL))
