"""`kvreplay.run`, and what it returns."""

import json
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias, Unpack

import numpy as np

from kvreplay.arrays import Bools
from kvreplay.config.options import known_options, option_names
from kvreplay.config.time_window import TimeWindow
from kvreplay.cost.work import Phase
from kvreplay.errors import UsageError, errors_about
from kvreplay.evaluate.models import fleet_summary
from kvreplay.evaluate.run import Evaluation, evaluate
from kvreplay.evaluate.summary import Summary
from kvreplay.evaluate.tasks import task_times
from kvreplay.experiment.command import ALWAYS_NAMED, as_given, command_line, worth_naming
from kvreplay.experiment.experiment import Experiment
from kvreplay.experiment.models import by_model
from kvreplay.experiment.options import RUN_OPTIONS
from kvreplay.experiment.pools import Catalogue
from kvreplay.experiment.replica import ReplicaModel
from kvreplay.experiment.resolve import resolve
from kvreplay.files.saved import CURVE, LATENCIES, REQUESTS, TASKS, TIMELINE
from kvreplay.library.keywords import RunKeywords
from kvreplay.library.result import Analysis, in_64_bits
from kvreplay.plugins.interfaces import Plugins
from kvreplay.plugins.loading import Plugin
from kvreplay.progress import Progress, ignore_progress
from kvreplay.search.curve.replayed import lru_curve
from kvreplay.serving.clock import TICKS_PER_MS, TICKS_PER_S
from kvreplay.serving.spec import Outcome
from kvreplay.serving.submitted import FORMAT
from kvreplay.trace.model import Trace

if TYPE_CHECKING:
    import polars as pl

_LATENCY_COLUMNS = (
    *("layout", "sent_s", "rejected", "met_slo", "replica", "decode_replica", "hit_tokens"),
    *("queue_ms", "prefill_ms", "transfer_ms", "ttft_ms", "tpot_ms", "e2e_ms", "shed", "restarts"),
    *("measured", "aborted", "preemptions", "migrations", "longest_gap_ms"),
)
Window: TypeAlias = str | tuple[float | str, float | str]


def run(trace: Any, *, timeline: Window | None = None, **options: Unpack[RunKeywords]) -> "Result":
    """Replay a trace through prefix caches, cost each request, and simulate serving it.

    `trace` is a path, a list of paths, a polars or Arrow table, a list of dicts, or a `Trace`.
    The options are those of `kvreplay run`, with `_` for `-` and a list where a flag repeats.
    `router`, `queue`, `cost` and `cache` also take a class or an instance; a cache with a size is
    the pair `(MyPolicy, "64GB")`. `timeline` is a window, as in "60s:70s" or (60, 70).
    """
    return run_with(trace, options, timeline)


def run_with(
    trace: Any,
    options: Mapping[str, Any],
    timeline: Window | None,
    progress: Progress = ignore_progress,
    is_only_summary: bool = False,
) -> "Result":
    given, catalogue = known_options(options, *RUN_OPTIONS), Catalogue()

    def settle(own: dict[str, Any]) -> tuple[Experiment, TimeWindow | None]:
        return (experiment := resolve(own, catalogue)), timeline_window(timeline, experiment)

    parts = by_model(trace, given, option_names(*RUN_OPTIONS), settle, progress)
    if len(parts) > 1 and timeline is not None:
        raise UsageError("--timeline shows one model: pick its requests with --where model=NAME")
    found = {}
    for name, source, (experiment, window) in parts:
        with errors_about(name if len(parts) > 1 else ""):
            found[name] = evaluate(
                source,
                experiment,
                progress,
                window or (0.0, 0.0),
                keeps_details=not is_only_summary,
            )
    return FleetResult(found, given) if len(parts) > 1 else Result(found[name], window)


def timeline_window(given: Window | None, experiment: Experiment) -> TimeWindow | None:
    if given is not None and not experiment.layouts:
        raise UsageError("--timeline needs a --layout to simulate")
    return None if given is None else TimeWindow.parse(given)


class Result(Analysis[Summary]):
    """A run's figures, and polars frames with a row a request, which are built when first read."""

    def __init__(self, evaluation: Evaluation, window: TimeWindow | None = None) -> None:
        self._evaluation, self._window = evaluation, window
        self.summary, self._traffic, scenario, self._cached_tokens, outcomes = evaluation
        self.outcomes = outcomes  # the simulator's own records, whose form may change
        self.models: dict[str, Result] = {}  # where the trace has several
        self._experiment = scenario.experiment
        self._replica, self._decode_replica = scenario.phases(*scenario.experiment.layouts)

    def __repr__(self) -> str:
        layouts = ", ".join(self.outcomes) or "no layout"
        return f"<Result: {self.summary.trace.requests:,} requests, {layouts}>"

    @cached_property
    def trace(self) -> Trace:
        """The requests, after `growth`."""
        return self._traffic.trace.in_64_bits()

    @property
    def command(self) -> str:
        if self._traffic.trace.format == FORMAT:
            return "# No command repeats a kvreplay.Simulation."
        # As given, not as resolved: a block size that is given is no longer an assumption.
        given = self._experiment
        options = worth_naming(given.options, *RUN_OPTIONS, always=ALWAYS_NAMED)
        # Even a class that can be imported may have been changed since it was.
        parts = (*given.plugins, *(cache.policy for cache in given.caches))
        objects = [part.name for part in parts if isinstance(part, Plugin) and not part.is_by_name]
        return command_line("run", self.summary.sources, options, objects)

    def saved_tables(self, progress: Progress = ignore_progress) -> "dict[str, pl.DataFrame]":
        import polars as pl

        tables = {REQUESTS: self.requests}
        by_layout = {LATENCIES: self.latencies, TASKS: self.tasks if self._traffic.agents else {}}
        for name, frames in by_layout.items():
            if named := [f.select(pl.lit(k).alias("layout"), pl.all()) for k, f in frames.items()]:
                tables[name] = pl.concat(named)
        if self._traffic.trace.block_size is not None:
            lru = lru_curve(self._traffic, self._replica.hybrid, progress)
            tables[CURVE] = lru.table(self._replica.block_bytes)
        return tables

    def saved_texts(self) -> dict[str, Iterable[str]]:
        from kvreplay.report.files.timeline import timeline_text

        return {TIMELINE: timeline_text(self._evaluation, self._window)} if self._window else {}

    @cached_property
    def timeline(self) -> dict[str, Any]:
        """The window that was asked for, as Trace Events. `kvreplay.save` saves it too."""
        if not self._window:
            raise UsageError("no steps were kept: give the run a window, as in timeline='60s:70s'")
        events: dict[str, Any] = json.loads("".join(self.saved_texts()[TIMELINE]))
        return events

    @cached_property
    def requests(self) -> "pl.DataFrame":
        """Each request run alone behind the first cache, in arrival order."""
        import polars as pl

        trace, prefill, decode = self._traffic.trace, self._replica, self._decode_replica
        index = np.arange(len(trace))
        frame = pl.DataFrame(
            {
                "request": index,
                "conversation": trace.conversation,
                "warmup": (index < self._traffic.warmup) | (index >= self._traffic.end),
                "arrival_s": trace.arrival_ns / (1e9 * self._traffic.load.speedup),
                "input_tokens": trace.input_tokens,
                "output_tokens": trace.output_tokens,
                "cached_tokens": self._cached_tokens,
            }
        )
        prefills = prefill.prefill(
            trace.input_tokens, self._cached_tokens, self._traffic.pictures()
        )
        decodes = decode.cost.decode(trace.input_tokens, trace.output_tokens)
        frame = frame.with_columns(
            *self._phase("prefill", prefill, prefills),
            *self._phase("decode", decode, decodes),
            *(pl.Series(f"observed_{name}", each) for name, each in trace.observations().items()),
            pl.Series("source_row", trace.source_row if trace.source_row is not None else index),
        )
        if "task" not in trace.tags:  # the user's own column keeps its name
            frame = frame.with_columns(task=pl.Series(self._traffic.task))
        columns = trace.tag_columns([*frame.columns, *_LATENCY_COLUMNS])
        for name, tag in trace.tags.items():
            values = pl.Series(columns[name], tag.values, pl.DataType.from_python(tag.kind))
            frame = frame.with_columns(values.gather(tag.codes))
        frame = in_64_bits(frame)
        shown = [index < self._traffic.end, *(run.sent for run in self.outcomes.values())]
        return frame.filter(np.logical_or.reduce(shown)) if trace.spare else frame

    @property
    def plugins(self) -> dict[str, Plugins]:
        """By layout, the instances of your classes that ran, with whatever they recorded."""
        ran = {layout: run.plugins for layout, run in self.outcomes.items()}
        if replayed := self._traffic.policies_replayed:
            ran["replay"] = {"cache": replayed}
        return ran

    @cached_property
    def latencies(self) -> "dict[str, pl.DataFrame]":
        """By layout. Each joins `requests` on `request`; one that was not served has nulls."""
        return {layout: self._latencies(run) for layout, run in self.outcomes.items()}

    @cached_property
    def tasks(self) -> "dict[str, pl.DataFrame]":
        """By layout, a row a task: what an agent does between two inputs from a person."""
        import polars as pl

        runs = self.outcomes.items()
        return {
            name: in_64_bits(pl.DataFrame(task_times(self._traffic, run)._asdict()))
            for name, run in runs
        }

    def _phase(self, name: str, replica: ReplicaModel, phase: Phase) -> "list[pl.Expr]":
        import polars as pl

        flops, moved, seconds, _ = (pl.lit(pl.Series(column)) for column in phase)
        is_compute_bound = pl.Series(replica.cost.is_compute_bound(phase.bf16_flops, phase.bytes))
        bound = pl.when(is_compute_bound).then(pl.lit("compute")).otherwise(pl.lit("memory"))
        return [
            flops.alias(f"{name}_flops"),
            moved.alias(f"{name}_bytes"),
            pl.when(moved > 0).then(flops / moved).alias(f"{name}_intensity"),
            pl.when(moved > 0).then(bound).alias(f"{name}_bound"),
            seconds.alias(f"{name}_s"),
        ]

    def _latencies(self, run: Outcome) -> "pl.DataFrame":
        import polars as pl

        def where(known: Bools, values: np.ndarray) -> pl.Series:
            return pl.Series(values).set(pl.Series(~known), None)

        served, gaps = run.completed, self._traffic.trace.output_tokens - 1
        ttft_ms = (run.first_token - run.arrival) / TICKS_PER_MS
        tpot_ms = (run.finish - run.first_token) / TICKS_PER_MS / np.maximum(gaps, 1)
        frame = pl.DataFrame(
            {
                "request": np.arange(len(served)),
                "sent_s": run.arrival / TICKS_PER_S,
                "rejected": run.rejected,
                "met_slo": run.met_slo,
                "replica": where(served, run.number[run.replica]),
                "decode_replica": where(served, run.number[run.decode_replica]),
                "hit_tokens": where(served, run.cached_tokens),
                "queue_ms": where(served, run.queue / TICKS_PER_MS),
                "prefill_ms": where(served, run.prefill / TICKS_PER_MS),
                "transfer_ms": where(served, run.transfer / TICKS_PER_MS),
                "ttft_ms": where(run.first_token >= 0, ttft_ms),
                "tpot_ms": where(served & (gaps > 0), tpot_ms),
                "e2e_ms": where(served, (run.finish - run.arrival) / TICKS_PER_MS),
                "shed": run.shed,
                "restarts": np.bincount(run.restarted, minlength=len(served)),
                "measured": run.measured,
                "aborted": run.aborted,
                "preemptions": np.bincount(run.preempted, minlength=len(served)),
                "migrations": np.bincount(run.migrated, minlength=len(served)),
                "longest_gap_ms": where(served & (gaps > 0), run.longest_gap / TICKS_PER_MS),
            }
        )
        return in_64_bits(frame.filter(run.sent) if self._traffic.trace.spare else frame)


class FleetResult(Result):
    """Of several models. `models` has each one's own result, and the frames here join theirs."""

    def __init__(self, found: Mapping[str, Evaluation], given: Mapping[str, Any]) -> None:
        self.models = {name: Result(each) for name, each in found.items()}
        self.summary, self._given, self._window = fleet_summary(found), given, None

    def __repr__(self) -> str:
        return f"<Result: {self.summary.trace.requests:,} requests, {', '.join(self.models)}>"

    def __getattr__(self, name: str) -> Any:
        if name in ("trace", "outcomes", "plugins"):
            raise AttributeError(f"each model has its own: read models[NAME].{name}")
        raise AttributeError(name)

    @property
    def command(self) -> str:
        return command_line("run", self.summary.sources, as_given(self._given, *RUN_OPTIONS))

    def saved_tables(self, progress: Progress = ignore_progress) -> "dict[str, pl.DataFrame]":
        tables = self._by_key(lambda result: result.saved_tables(progress))
        return {name: table for name, table in tables.items() if name != CURVE}

    @cached_property
    def requests(self) -> "pl.DataFrame":
        return self._by_key(lambda result: {"": result.requests})[""]

    @cached_property
    def latencies(self) -> "dict[str, pl.DataFrame]":
        return self._by_key(lambda result: result.latencies)

    @cached_property
    def tasks(self) -> "dict[str, pl.DataFrame]":
        return self._by_key(lambda result: result.tasks)

    def _by_key(
        self, frames_of: "Callable[[Result], dict[str, pl.DataFrame]]"
    ) -> "dict[str, pl.DataFrame]":
        """Join the models' frames under a column `served_by`. Each model numbers its requests."""
        import polars as pl

        frames: dict[str, list[pl.DataFrame]] = {}
        for name, result in self.models.items():
            for key, frame in frames_of(result).items():
                frames.setdefault(key, []).append(
                    frame.select(pl.lit(name).alias("served_by"), pl.exclude("served_by"))
                )
        return {key: pl.concat(each, how="diagonal_relaxed") for key, each in frames.items()}
