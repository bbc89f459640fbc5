"""The figures of a plan: `--json`, summary.json and `Plan.to_dict()`.

Prices are in the user's currency, and null without `--price`.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from kvreplay.evaluate.summary import (
    ApiCost,
    Figures,
    FleetFigures,
    Headroom,
    Serving,
    TraceSummary,
)
from kvreplay.experiment.target import missed_at, rank
from kvreplay.launch.summary import Launch, LaunchCommand

Cause = Literal["rejected", "shed", "prompt_length", "queue", "prefill", "transfer", "decode"]


class Candidate(Figures, frozen=True, kw_only=True):
    """One deployment, and how it did."""

    name: Annotated[str, Meta(description="As in '8 × h100, 3p1d, TP 2, kv-aware'.")]
    family: Literal["colocated", "pd"]
    gpu: Annotated[str, Meta(description="Or, as in 'h100 and h20', each pool's.")]
    gpus: int
    layout: str
    options: Annotated[dict[str, Any], Meta(description="With these, `run` simulates it.")]
    price_per_hour: float | None
    slo_attainment: Annotated[float, Meta(description="With classes, that of the worst.")]
    overloaded: bool
    meets_slo: Annotated[bool, Meta(description="Reaches --attainment and is not overloaded.")]
    worst_attainment: Annotated[
        float | None, Meta(description="Under --window, --seeds, --spare and --headroom, if given.")
    ] = None

    @property
    def judged_attainment(self) -> float:
        return self.slo_attainment if self.worst_attainment is None else self.worst_attainment


class Limit(Figures, frozen=True, kw_only=True):
    """Why requests miss the SLO: at the speed-up that breaks it, if there is one."""

    cause: Cause | None
    misses: Annotated[dict[Cause, float], Meta(description="Shares of all requests.")]
    sentence: str


class Choice(Candidate, frozen=True, kw_only=True):
    command: Annotated[str, Meta(description="The `kvreplay run` command that reproduces it.")]
    serving: Serving
    price_per_million_tokens: Annotated[float | None, Meta(description="As in `serving`.")]
    price_per_million_output_tokens: float | None
    headroom: Annotated[
        Headroom | None, Meta(description="Null if it misses the SLO, and in a closed loop.")
    ]
    limit: Limit

    @property
    def rank(self) -> tuple[Any, ...]:
        """The sort key that the search uses."""
        score = self.serving.score._replace(
            overloaded=self.overloaded, missed=missed_at(self.judged_attainment)
        )
        return rank(score, self.meets_slo, self.price_per_hour or self.gpus)


class Sensitivity(Figures, frozen=True, kw_only=True):
    """The search again, with every step's time moved by the cost model's measured error."""

    direction: Literal["slower", "faster"]
    prefill_factor: float
    decode_factor: float
    slo_attainment: Annotated[float, Meta(description="The winner's.")]
    meets_slo: Annotated[bool, Meta(description="Whether the winner still does.")]
    survives: Annotated[bool, Meta(description="It does, and nothing cheaper does.")]
    cheapest: Candidate | None


def gpus_range(gpus: int, cases: list[Sensitivity]) -> list[int | None] | None:
    """The fewest and the most GPUs needed over the cases. `gpus` is the winner's."""
    if not cases:
        return None
    needs = [gpus if c.survives else c.cheapest.gpus if c.cheapest else None for c in cases]
    known = [gpus, *filter(None, needs)]
    return [min(known), max(known) if needs[0] else None]


class SearchCounts(Figures, frozen=True, kw_only=True):
    """What became of each deployment in the space. The next five add up to the first."""

    deployments: int
    simulated: Annotated[int, Meta(description="To the end.")] = 0
    stopped_early: int = 0
    pruned: Annotated[int, Meta(description="Ruled out by a bound.")] = 0
    dearer: Annotated[
        int, Meta(description="Skipped: they cost more than the best of their kind.")
    ] = 0
    passed_over: Annotated[int, Meta(description="Not tried by a guided search.")] = 0
    sampled: Annotated[int, Meta(description="Those tried on a part of the trace.")] = 0
    method: Literal["guided", "exhaustive"] = "exhaustive"


class SeedSpread(Figures, frozen=True, kw_only=True):
    """The winner with nothing failing, on each seed from the first."""

    first_seed: int
    resampled: Annotated[bool, Meta(description="The later seeds ran with --resample.")]
    slo_attainment: Annotated[list[float], Meta(description="Of the worst class and --window.")]
    meets_slo: list[bool]


class Period(Figures, frozen=True, kw_only=True):
    """The least of the winner's design that one part of the trace needs."""

    start_s: float
    end_s: float
    requests: int
    replicas: Annotated[list[int], Meta(description="Of each pool, prefill first.")]
    gpus: int
    price_per_hour: float | None = None


class Bill(Figures, frozen=True, kw_only=True):
    """A month is 730 hours."""

    price_per_hour: float
    price_per_month: float
    following_per_hour: Annotated[
        float | None, Meta(description="If the replicas follow the load. It needs a day's trace.")
    ] = None
    following_per_month: float | None = None


class TierWorth(Figures, frozen=True, kw_only=True):
    """The winner against the cheapest without this tier. If there is none, the savings are null."""

    name: str
    spec: Annotated[str | None, Meta(description="As the winner has it; null if it does not.")]
    size: str | None
    gpus_without: int | None
    gpus_saved: int | None
    saved_per_hour: float | None
    saved_per_month: float | None


class Proof(Figures, frozen=True, kw_only=True):
    """A test of the winner's smallest unit. The ranges are of its means, as in `sensitivity`."""

    steps: list[LaunchCommand]
    ttft_ms: list[float]
    tpot_ms: list[float]


class PlanSummary(TraceSummary, frozen=True, kw_only=True):
    """In `settings`, what was listed is a list. `trace` is after --growth."""

    command: Annotated[str, Meta(description="The `kvreplay plan` command that reproduces this.")]
    sentence: Annotated[str, Meta(description="The answer, or why nothing meets the SLO.")]
    winner: Annotated[Choice | None, Meta(description="The cheapest that meets the SLO.")]
    colocated: Annotated[
        Choice | None, Meta(description="The cheapest that meets the SLO, or else the best found.")
    ]
    pd: Annotated[Choice | None, Meta(description="The same, of PD and conditional PD.")]
    frontier: Annotated[
        list[Candidate],
        Meta(description="By cost. Each attains more than all cheaper ones that keep up."),
    ]
    sensitivity: Annotated[
        list[Sensitivity], Meta(description="Empty without a winner or a measured error.")
    ]
    robustness: Annotated[str, Meta(description="`sensitivity` in words; empty without a winner.")]
    accuracy: Annotated[str, Meta(description="The cost model's measured error.")]
    search: SearchCounts
    gpus_range: Annotated[
        list[int | None] | None,
        Meta(description="The GPUs needed in `sensitivity`'s cases. A null end is beyond --gpus."),
    ] = None
    by_gpu: Annotated[
        list[Candidate], Meta(description="For each kind of GPU, as `colocated` is for its kind.")
    ] = field(default_factory=list)
    searched: Annotated[
        dict[str, list[Any]], Meta(description="Each tp, ep, pp, attention_dp and kv_dtype.")
    ] = field(default_factory=dict)
    seeds: Annotated[SeedSpread | None, Meta(description="Null if nothing is random.")] = None
    periods: Annotated[list[Period], Meta(description="With --window, or for a day's bill.")] = (
        field(default_factory=list)
    )
    stacks: Annotated[list[str], Meta(description="Those of --emit that run the winner.")] = field(
        default_factory=list
    )
    stack_sentence: Annotated[str, Meta(description="The same in words, or why none does.")] = ""
    launch: Annotated[Launch | None, Meta(description="Only with --emit.")] = None
    proof: Annotated[Proof | None, Meta(description="Null without a winner or a schedule.")] = None
    bill: Annotated[Bill | None, Meta(description="With prices.")] = None
    tiers: list[TierWorth] = field(default_factory=list)
    api_cost: Annotated[list[ApiCost], Meta(description="For each usual TTL.")] = field(
        default_factory=list
    )
    models: Annotated[
        dict[str, Choice | None],
        Meta(description="Where there are several, each one's winner. `winner` is then null."),
    ] = field(default_factory=dict)
    plans: Annotated["dict[str, PlanSummary]", Meta(description="Of those models.")] = field(
        default_factory=dict
    )
    fleet: Annotated[FleetFigures | None, Meta(description="If each has a winner.")] = None

    @property
    def choices(self) -> list[Choice]:
        return [choice for choice in (self.colocated, self.pd) if choice]
