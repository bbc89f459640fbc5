"""What a report says about how far its latencies can be trusted."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from kvreplay.arrays import Ints
from kvreplay.cost.calibration import shipped
from kvreplay.cost.catalogue.layers import Kda, Mamba, Mamba2
from kvreplay.cost.deployment import Deployment
from kvreplay.cost.profile import Errors, Profile, ReplicaLoad, ReuseErrors
from kvreplay.cost.weights import layer_matrices
from kvreplay.words.notices import Notice, notice

# Assumptions: how much wider a stretch's log is for each thing that was never measured, and for
# each doubling past the longest context or the largest batch; and the most that it is multiplied.
_WIDER_EACH, _WIDEST = 0.25, 2.5
_FURTHEST = 100.0  # a factor beyond which a range says nothing more
_UNTIMED: dict[type | tuple[type, ...], str] = {Kda: "KDA layers", (Mamba, Mamba2): "Mamba layers"}


class Stretch(NamedTuple):
    """Real times, as multiples of the predicted ones, at the ends of what is likely."""

    fast: float
    slow: float

    def __or__(self, other: "Stretch") -> "Stretch":
        return Stretch(min(self.fast, other.fast), max(self.slow, other.slow))

    def widened(self, power: float = 1.0, by: float = 0.0) -> "Stretch":
        fast, slow = self.fast**power / math.exp(by), self.slow**power * math.exp(by)
        return Stretch(max(fast, 1 / _FURTHEST), min(slow, _FURTHEST))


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
        """The error on like traffic."""
        like = self._like(reuse)
        colocated = Margin(like.ttft, like.tpot)
        if pd and like.pd:
            return Margin(*like.pd[::-1])
        return colocated | Margin(*self.errors.pd[::-1]) if pd and self.errors.pd else colocated

    def stretch(self, reuse: bool, load: ReplicaLoad) -> Stretch:
        """The range of error on like traffic, widened for a load unlike any that was measured."""
        errors = self.errors
        if errors.loads and errors.stretch and not self.untested:
            doublings = min(map(load.doublings_from, errors.loads))
            return Stretch(*errors.stretch).widened(by=errors.widening * doublings)
        usual = shipped().errors["new-gpu"]
        if errors.loads:  # a profile calibrated on loads says nothing of untested features
            errors = usual

        def measured(reuse: bool, pd: bool) -> Stretch:
            return _stretch(errors, reuse, pd) or _stretch(usual, reuse, pd) or Stretch(1, 1)

        if reuse and load.is_split:
            stretch = measured(reuse=True, pd=False) | measured(reuse=False, pd=True)
        else:
            stretch = measured(reuse, load.is_split)
        ratios = load.context / errors.max_context_tokens, load.batch / errors.max_batch
        beyond = len(self.untested) + sum(max(0.0, math.log2(ratio)) for ratio in ratios)
        return stretch.widened(power=min(_WIDEST, 1 + _WIDER_EACH * beyond))

    def statement_for(self, reuse: bool, colocated: bool, pd: bool) -> str:
        """One sentence, for traffic with or without reuse on these kinds of layout."""
        like, start = self._like(reuse), f"{self.subject} off by a median of"
        own, split = self.margin(reuse, False), self.margin(reuse, True)
        pd = pd and bool(like.pd or self.errors.pd)
        if pd and not colocated:
            return f"{start} {split} under PD, on {like.basis}."
        under_pd = f" (under PD, {split.tpot:.0%} and {split.ttft:.0%})" if pd else ""
        return f"{start} {own}{under_pd}, on {like.basis}."

    def _like(self, reuse: bool) -> Errors | ReuseErrors:
        return self.errors.reuse if reuse and self.errors.reuse else self.errors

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


def _stretch(errors: Errors, reuse: bool, pd: bool) -> Stretch | None:
    ends = errors.reuse and errors.reuse.stretch if reuse else None
    ends = ends or (errors.pd_stretch if pd else errors.stretch)
    return Stretch(*ends) if ends else None


def load_of(decoder: Deployment, prompts: Ints, outputs: Ints, batch: int, pd: bool) -> ReplicaLoad:
    """`batch` is one attention rank's."""
    sharding, options = decoder.sharding, decoder.options
    return ReplicaLoad(
        context=max(1, round(float(prompts.mean() + outputs.mean() / 2))),
        batch=max(1, batch),
        gpus=decoder.gpus,
        setup=(
            "pd" if pd else "colocated",
            options.engine,
            f"{decoder.dtype} weights",
            f"{sharding.kv_dtype} KV",
            "DP attention" if sharding.attention_dp else "TP attention",
            f"{options.draft_tokens} drafts",
        ),
    )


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
        "pipeline parallelism": sharding.pp > 1,
    }
    mixers, gpu = model.mixers, deployment.gpu
    dense_dtypes = {matrix.dtype for matrix in layer_matrices(model)} - {"bf16", "fp16"}
    of_the_model = {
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
