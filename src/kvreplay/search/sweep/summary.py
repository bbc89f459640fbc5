"""The figures of a sweep: `--json`, summary.json and `Sweep.to_dict()`.

table.parquet and table.csv hold `rows`, with `options` spread into a column for each axis of the
grid. Such a column has the option's name, except that the axis `layout` is `layout_option`.
"""

import math
from collections.abc import Sequence
from os.path import dirname
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_type_hints

from msgspec import Meta, field, structs

from kvreplay.evaluate.summary import Figures, SavedSummary
from kvreplay.experiment.target import Score, missed_at
from kvreplay.words.notices import SavedNotice

if TYPE_CHECKING:
    import polars as pl

_NOT_IN_TABLE = (
    "notices",
    "seed",
    "baseline_point",
    "baseline_layout",
    "differences",
    "attainment_target",
)
# The table has these only where some row does.
_SOMETIMES = (
    *("model", "nodes", "deployment", "why_none", "gpus_least", "gpus_most", "price_per_month"),
    *("following_per_month", "api_per_month"),
)


class Difference(Figures, frozen=True, kw_only=True):
    """A row's figure less its baseline's on the same seed: the mean, and its 95% interval."""

    mean: float
    low: float | None  # None with one seed
    high: float | None


class SweepRow(Figures, frozen=True, kw_only=True):
    """One layout of one point. A point that failed, or has `layout = "none"`, has one row."""

    point: Annotated[int, Meta(description="From 0, in the grid's order.")]
    trace: str
    options: Annotated[dict[str, Any], Meta(description="The point's value on each axis.")]
    seed: Annotated[int | None, Meta(description="Only in seed_rows.")] = None
    model: Annotated[
        str | None,
        Meta(description="One of the trace's several. A plan's row without is the whole."),
    ] = None
    layout: str | None = None
    gpus_used: int | None = None
    best: Annotated[bool | None, Meta(description="The best layout of its point.")] = None
    requests: int | None = None
    ceiling_hit_rate: float | None = None
    cache_hit_rate: Annotated[float | None, Meta(description="One cache sees everything.")] = None
    cache_blocks: int | None = None
    cache_bytes: int | None = None
    cache_memory_bound_prefills: int | None = None
    completed: int | None = None
    rejected: int | None = None
    shed: int | None = None
    overloaded: bool | None = None
    hit_rate: Annotated[float | None, Meta(description="The cluster's.")] = None
    slo_attainment: float | None = None
    judged_attainment: Annotated[float | None, Meta(description="As in a run.")] = None
    goodput_rps: float | None = None
    gpu_hours: float | None = None
    output_tokens_per_s_per_gpu: float | None = None
    input_tokens_per_s_per_gpu: float | None = None
    tokens_per_s_per_user: float | None = None
    worst_window_attainment: float | None = None
    max_load: float | None = None
    cost: float | None = None
    price_per_million_tokens_as_run: float | None = None
    price_per_hour: float | None = None
    price_per_million_tokens: float | None = None
    price_per_million_output_tokens: float | None = None
    tier_written_bytes: Annotated[int | None, Meta(description="To all the tiers.")] = None
    memory_bound_prefills: int | None = None
    preemptions: int | None = None
    ttft_mean_ms: float | None = None
    ttft_p50_ms: float | None = None
    ttft_p90_ms: float | None = None
    ttft_p99_ms: float | None = None
    tpot_mean_ms: float | None = None
    tpot_p50_ms: float | None = None
    tpot_p90_ms: float | None = None
    tpot_p99_ms: float | None = None
    e2e_mean_ms: float | None = None
    e2e_p50_ms: float | None = None
    e2e_p90_ms: float | None = None
    e2e_p99_ms: float | None = None
    task_mean_s: float | None = None
    task_p50_s: float | None = None
    task_p90_s: float | None = None
    task_p99_s: float | None = None
    token_gap_p99_ms: float | None = None
    pools: Annotated[
        str | None, Meta(description="A replica of each pool in words, prefill first.")
    ] = None
    prefill_pool_gpu: Annotated[str | None, Meta(description="Under PD, its GPU's name.")] = None
    prefill_pool_gpus: Annotated[int | None, Meta(description="Under PD, how many it has.")] = None
    decode_pool_gpu: str | None = None
    decode_pool_gpus: int | None = None
    nodes: int | None = None
    attainment_target: float | None = None
    deployment: Annotated[str | None, Meta(description="A plan's winner.")] = None
    why_none: Annotated[str | None, Meta(description="Why a plan has none.")] = None
    gpus_least: Annotated[int | None, Meta(description="These two are a plan's gpus_range.")] = None
    gpus_most: int | None = None
    price_per_month: float | None = None
    following_per_month: float | None = None
    api_per_month: Annotated[float | None, Meta(description="With the cheaper TTL.")] = None
    classes: Annotated[
        dict[str, float | None],
        Meta(
            description="Each class's figures, by their columns, as in class_paid_slo_attainment."
        ),
    ] = field(default_factory=dict)
    metrics: Annotated[
        dict[str, float | None], Meta(description="What the sweep's own metrics gave, by column.")
    ] = field(default_factory=dict)
    baseline_point: int | None = None
    baseline_layout: str | None = None
    differences: Annotated[
        dict[str, Difference], Meta(description="By column, from that point and layout.")
    ] = field(default_factory=dict)
    intervals: Annotated[
        dict[str, tuple[float, float]],
        Meta(description="With several seeds: the 95% confidence interval of each column's mean."),
    ] = field(default_factory=dict)
    warnings: Annotated[str | None, Meta(description="The point's, joined by ' | '.")] = None
    notices: Annotated[
        list[SavedNotice],
        Meta(description="Those warnings, with their codes. The table omits them."),
    ] = field(default_factory=list)
    error: Annotated[str | None, Meta(description="Why the point failed.")] = None

    @property
    def score(self) -> Score:
        e2e_p90 = math.inf if self.e2e_p90_ms is None else self.e2e_p90_ms
        return Score(bool(self.overloaded), missed_at(self.judged_attainment or 0.0), e2e_p90)

    def with_notices(self, notices: list[SavedNotice]) -> "SweepRow":
        warnings = " | ".join(each.message for each in notices) or None
        return structs.replace(self, warnings=warnings, notices=notices)

    def figure(self, column: str) -> Any:
        own = self.metrics if column in self.metrics else self.classes
        return own[column] if column in own else getattr(self, column, None)


class Recommendation(Figures, frozen=True, kw_only=True):
    """The best point for one question: a trace, with one model in a run, or one load in a plan."""

    trace: str
    model: str | None
    question: Annotated[str, Meta(description="Those in words.")]
    point: Annotated[int | None, Meta(description="Null if none can be ranked.")]
    choice: Annotated[str, Meta(description="Its values on the other axes.")]
    sentence: str
    change: Annotated[str, Meta(description="From the same question of the trace before.")] = ""


class SweepSummary(SavedSummary, frozen=True, kw_only=True):
    """`sources` are as the sweep file names them, and `settings` are what every point has."""

    grid: Annotated[dict[str, list[Any]], Meta(description="Each axis and its values.")]
    command: Annotated[str, Meta(description="The command that reproduces this; empty for a dict.")]
    sentence: str
    points: int
    failed: int
    seeds: Annotated[int, Meta(description="Above 1, a row's figures are means over them.")] = 1
    rows: list[SweepRow]
    seed_rows: Annotated[
        list[SweepRow], Meta(description="With several seeds: the rows that are averaged.")
    ] = field(default_factory=list)
    baseline: Annotated[
        dict[str, Any], Meta(description="A point is compared with the one that has these values.")
    ] = field(default_factory=dict)
    best_point: Annotated[int | None, Meta(description="Where there is one question.")] = None
    runs: Annotated[Literal["run", "plan"], Meta(description="The command of each point.")] = "run"
    ranked_by: str = ""
    recommendations: list[Recommendation] = field(default_factory=list)

    def best_rows(self) -> list[SweepRow]:
        """A row for each model of each point: that of its best layout, where it has several."""
        by_point: dict[object, SweepRow] = {}
        for row in self.rows:
            if row.best or (row.point, row.model) not in by_point:
                by_point[row.point, row.model] = row
        return list(by_point.values())


def as_text(value: object) -> str:
    if isinstance(value, list):
        return " ".join(value) or "none"
    return "default" if value is None else str(value)


def tidy_table(summary: SweepSummary, by_seed: bool = False) -> "pl.DataFrame":
    """Column types come from the grid and from `SweepRow`, whichever points failed."""
    import polars as pl

    columns, rows = [], (summary.seed_rows if by_seed else []) or summary.rows
    for name, hint in get_type_hints(SweepRow).items():
        cells = [getattr(row, name) for row in rows]
        if name == "options":
            columns += [_axis(axis, values, cells) for axis, values in summary.grid.items()]
        elif name in ("classes", "metrics"):
            keys = dict.fromkeys(key for cell in cells for key in cell)
            columns += [
                pl.Series(key, [cell.get(key) for cell in cells], pl.Float64) for key in keys
            ]
        elif name == "intervals":
            for key in dict.fromkeys(key for cell in cells for key in cell):
                ends = zip(*(cell.get(key, (None, None)) for cell in cells), strict=True)
                pairs = zip(("low", "high"), ends, strict=True)
                columns += [
                    pl.Series(f"{key}_{side}", values, pl.Float64) for side, values in pairs
                ]
        elif name in _SOMETIMES and set(cells) == {None}:
            continue
        elif name not in _NOT_IN_TABLE or (by_seed and name == "seed"):
            title = "served_by" if name == "model" else name  # an axis may be `model`
            columns.append(pl.Series(title, cells, (get_args(hint) or (hint,))[0]))
    return pl.DataFrame(columns)


def differences_table(summary: SweepSummary) -> "pl.DataFrame":
    """A row for each figure of each row that has a baseline."""
    import polars as pl

    pairs = [(row, column) for row in summary.rows for column in row.differences]

    def of_rows(name: str, kind: Any) -> pl.Series:
        return pl.Series(name, [getattr(row, name) for row, _ in pairs], kind)

    options = [row.options for row, _ in pairs]
    return pl.DataFrame(
        [
            *(of_rows("point", int), of_rows("trace", str)),
            *(_axis(axis, values, options) for axis, values in summary.grid.items()),
            *[of_rows("model", str).alias("served_by")] * any(row.model for row, _ in pairs),
            *(of_rows("layout", str), of_rows("baseline_point", int)),
            of_rows("baseline_layout", str),
            pl.Series("figure", [column for _, column in pairs], pl.String),
            *(
                pl.Series(end, [getattr(row.differences[c], end) for row, c in pairs], pl.Float64)
                for end in Difference.__struct_fields__
            ),
        ]
    )


def _axis(axis: str, values: list[Any], rows: list[dict[str, Any]]) -> "pl.Series":
    import polars as pl

    name = f"{axis}_option" if axis in SweepRow.__struct_fields__ and axis != "model" else axis
    kinds = {type(value) for value in values}
    kind: Any = float if kinds == {int, float} else kinds.pop() if len(kinds) == 1 else str
    if kind in (bool, int, float):
        return pl.Series(name, [kind(options[axis]) for options in rows], kind)
    return pl.Series(name, [as_text(options[axis]) for options in rows], pl.String)


def short_name(trace: str, traces: Sequence[str]) -> str:
    """The trace's path, without a folder that all the traces are in."""
    folders = set(map(dirname, traces))
    return trace.removeprefix(f"{folders.pop()}/") if len(folders) == 1 else trace
