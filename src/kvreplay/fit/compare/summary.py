"""The figures of `compare`. An error is a fraction of what was observed; the unknown is null."""

from typing import Annotated, Literal

from msgspec import Meta

from kvreplay.evaluate.summary import Figures, TraceSummary


class Agreement(Figures, frozen=True, kw_only=True):
    """Of one metric, over the requests that have it both observed and predicted."""

    requests: int
    observed_mean: float
    predicted_mean: float
    observed_p50: float
    predicted_p50: float
    observed_p90: float
    predicted_p90: float
    observed_p99: float
    predicted_p99: float
    median_error: Annotated[float, Meta(description="Of |predicted / observed - 1| by request.")]
    p90_error: float
    bias: Annotated[float, Meta(description="The median with its sign; above 0 is too high.")]

    @property
    def error_of_mean(self) -> float:
        return self.predicted_mean / self.observed_mean - 1


class Agreements(Figures, frozen=True, kw_only=True):
    ttft_ms: Agreement | None
    tpot_ms: Agreement | None
    e2e_ms: Agreement | None
    cached_tokens: Agreement | None

    def known(self) -> dict[str, Agreement]:
        return {name: found for name in self.__struct_fields__ if (found := getattr(self, name))}


class Band(Figures, frozen=True, kw_only=True):
    """The requests whose value is from `least` to `most`."""

    least: float
    most: float
    requests: int
    metrics: Agreements


class Bands(Figures, frozen=True, kw_only=True):
    """By what was observed, or by the simulation where the log does not say."""

    prompt_tokens: list[Band]
    hit_share: list[Band]
    in_flight: list[Band]


class PartCheck(Figures, frozen=True, kw_only=True):
    """One part of the model, set apart from the others as far as the log allows."""

    part: Literal["hits", "prefill", "decode", "queueing"]
    measure: Annotated[str, Meta(description="What is averaged, or why nothing can be.")]
    requests: int = 0
    observed: Annotated[float | None, Meta(description="Tokens for hits, else ms.")] = None
    predicted: float | None = None
    is_off: bool | None = None


class CompareSummary(TraceSummary, frozen=True, kw_only=True):
    layout: str
    recorded_replicas: Annotated[list[str], Meta(description="In the order of their numbers.")]
    metrics: Agreements
    by: Bands
    parts: list[PartCheck]
    sentence: str
