"""What a report says about how far its latencies can be trusted."""

from dataclasses import dataclass
from typing import NamedTuple

from kvreplay.cost.calibration import shipped
from kvreplay.cost.catalogue.layers import CompressedAttention, DeltaNet, Kda, Mamba, Mamba2
from kvreplay.cost.deployment import Deployment
from kvreplay.cost.profile import Errors, Profile
from kvreplay.cost.weights import layer_matrices
from kvreplay.words.notices import Notice, notice

_UNTIMED: dict[type | tuple[type, ...], str] = {
    CompressedAttention: "compressed attention",
    DeltaNet: "Gated DeltaNet layers",
    Kda: "KDA layers",
    (Mamba, Mamba2): "Mamba layers",
}


class Margin(NamedTuple):
    """Median errors, as fractions of measured latencies."""

    ttft: float
    tpot: float

    def __or__(self, other: "Margin") -> "Margin":
        return Margin(max(self.ttft, other.ttft), max(self.tpot, other.tpot))

    def __str__(self) -> str:
        return f"{self.tpot:.0%} in TPOT and {self.ttft:.0%} in TTFT"


@dataclass(frozen=True)
class Accuracy:
    subject: str  # of the statement, up to "off by"
    errors: Errors
    max_batch: int  # on a replica
    untested: tuple[str, ...]  # what this deployment has that no measurement had

    def margin(self, reuse: bool, pd: bool) -> Margin:
        """The error on like traffic. PD was never measured with reuse, so it takes the larger."""
        errors = self.errors
        like = errors.reuse if reuse and errors.reuse else errors
        colocated = Margin(like.ttft, like.tpot)
        if not (pd and errors.pd):
            return colocated
        split = Margin(ttft=errors.pd[1], tpot=errors.pd[0])
        return split if like is errors else split | colocated

    def statement_for(self, reuse: bool, colocated: bool, pd: bool) -> str:
        """One sentence, for traffic with or without reuse on these kinds of layout."""
        errors, start = self.errors, f"{self.subject} off by a median of"
        own, split = self.margin(reuse, False), self.margin(False, True)
        pd = pd and errors.pd is not None
        if reuse and errors.reuse:
            under_pd = f"; under PD, measured only without reuse, by {split}" if pd else ""
            return f"{start} {own}, on {errors.reuse.basis}{under_pd}."
        if pd and not colocated:
            return f"{start} {split} under PD, on {errors.basis}."
        under_pd = f" (under PD, {split.tpot:.0%} and {split.ttft:.0%})" if pd else ""
        return f"{start} {own}{under_pd}, on {errors.basis}."

    def notices(self, max_context_tokens: int, max_batch: int) -> list[Notice]:
        """For a run that reached this context, and so many sequences on a replica at once."""
        beyond = list(self.untested)
        if max_context_tokens > self.errors.max_context_tokens:
            beyond.append(
                f"a context of {max_context_tokens:,} tokens (measured up to "
                f"{self.errors.max_context_tokens:,})"
            )
        if max_batch > self.max_batch:
            beyond.append(f"a batch of {max_batch:,} (measured up to {self.max_batch:,})")
        return [notice("outside_validated_range", what=" and ".join(beyond))] if beyond else []


def accuracy_of(deployment: Deployment, kind: str, profile: Profile | None) -> Accuracy:
    """`kind` is what `--cost` was given."""
    errors: Errors | None = shipped().errors[kind] if profile is None else profile.errors
    if errors is None:
        errors = shipped().errors["new-gpu"]
        subject = "This profile's error has not been measured. The default cost is"
    else:
        subject = f"The {kind} cost is" if kind.isalpha() else "This profile is"
    return Accuracy(
        subject=subject,
        errors=errors,
        max_batch=errors.max_batch * deployment.sharding.attention_ranks,
        untested=tuple(_untested(deployment, profile)),
    )


def _untested(deployment: Deployment, profile: Profile | None) -> list[str]:
    model, sharding = deployment.model, deployment.sharding
    measured = profile.models if profile else ()
    features = {
        "context parallelism": sharding.cp > 1,
        "speculative decoding": deployment.options.draft_tokens > 0,
    }
    mixers, gpu = model.mixers, deployment.gpu
    dense_dtypes = {matrix.dtype for matrix in layer_matrices(model)} - {"bf16", "fp16"}
    of_the_model = {
        "sparse attention": any(kind.indexer for kind in model.attention),
        "chunked attention": model.window[1],
        **{name: any(isinstance(m, kind) for m in mixers) for kind, name in _UNTIMED.items()},
        "4-bit KV": sharding.kv_dtype not in ("bf16", "fp16", "fp8"),
        "dense weights that are unpacked to multiply": any(
            gpu.compute_dtype(dtype) == "bf16" for dtype in dense_dtypes
        ),
    }
    if measured:
        origin = f"{model.name} (the profile was made from {', '.join(measured)})"
        of_the_model = {origin: model.name not in measured}
    return [name for name, used in (features | of_the_model).items() if used]
