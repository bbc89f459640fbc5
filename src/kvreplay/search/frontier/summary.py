"""The figures of a frontier: `--json`, summary.json and `Frontier.to_dict()`."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from kvreplay.evaluate.summary import Figures, TraceSummary


class FrontierPoint(Figures, frozen=True, kw_only=True):
    """One deployment under one load. No other on its line is better in both figures."""

    name: str
    gpu: str
    family: Literal["colocated", "pd"]
    gpus: int
    load: Annotated[int, Meta(description="Clients or sessions, as the summary's `load` says.")]
    options: Annotated[dict[str, Any], Meta(description="With these, `run` simulates it.")]
    command: str
    output_tokens_per_s_per_gpu: float
    tokens_per_s_per_user: float
    price_per_million_tokens: Annotated[
        float | None, Meta(description="In and out, at this load. Null without --price.")
    ]
    ttft_p99_ms: float | None
    slo_attainment: float
    meets_slo: Annotated[bool, Meta(description="In each class, and each --window.")]


class FrontierSummary(TraceSummary, frozen=True, kw_only=True):
    command: str
    sentence: str
    load: Annotated[Literal["concurrency", "sessions"], Meta(description="The option varied.")]
    points: Annotated[
        list[FrontierPoint], Meta(description="By line, a GPU and a family, from the slowest.")
    ]
    simulated: Annotated[int, Meta(description="Runs, on the whole trace or on a part of it.")]
    accuracy: str

    def lines(self) -> dict[tuple[str, str], list[FrontierPoint]]:
        found: dict[tuple[str, str], list[FrontierPoint]] = {}
        for point in self.points:
            found.setdefault((point.gpu, point.family), []).append(point)
        return found
