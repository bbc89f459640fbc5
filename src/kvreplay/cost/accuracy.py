"""What a report says about how far its latencies can be trusted."""

from dataclasses import dataclass

from kvreplay.cost.calibration import shipped
from kvreplay.cost.catalogue.layers import CompressedAttention, DeltaNet, Kda, Mamba, Mamba2
from kvreplay.cost.deployment import Deployment
from kvreplay.cost.profile import Errors, Profile
from kvreplay.cost.weights import layer_matrices

_UNTIMED: dict[type | tuple[type, ...], str] = {
    CompressedAttention: "compressed attention",
    DeltaNet: "Gated DeltaNet layers",
    Kda: "KDA layers",
    (Mamba, Mamba2): "Mamba layers",
}


@dataclass(frozen=True)
class Accuracy:
    """Errors are medians, as fractions of measured latencies."""

    statement: str
    ttft_error: float
    tpot_error: float
    pd_errors: tuple[float, float] | None  # of TPOT and TTFT under PD, where measured apart
    max_context_tokens: int
    max_batch: int
    untested: tuple[str, ...]  # what this deployment has that no measurement had

    def warnings(self, max_context_tokens: int, max_batch: int) -> list[str]:
        """For a run that reached this context, and so many sequences on a replica at once."""
        beyond = list(self.untested)
        if max_context_tokens > self.max_context_tokens:
            beyond.append(
                f"a context of {max_context_tokens:,} tokens (measured up to "
                f"{self.max_context_tokens:,})"
            )
        if max_batch > self.max_batch:
            beyond.append(f"a batch of {max_batch:,} (measured up to {self.max_batch:,})")
        if not beyond:
            return []
        return [
            f"the cost model is outside its validated range, with {' and '.join(beyond)}; "
            "its error there is unknown. `kvreplay calibrate` fits it to your own measurements"
        ]


def accuracy_of(deployment: Deployment, kind: str, profile: Profile | None) -> Accuracy:
    """`kind` is what `--cost` was given."""
    errors: Errors | None = shipped().errors[kind] if profile is None else profile.errors
    if errors is None or (profile is not None and profile.gpu != deployment.gpu.name):
        errors = shipped().errors["new-gpu"]
        statement = "This profile's error has not been measured. The default cost is"
    else:
        statement = f"The {kind} cost is" if kind.isalpha() else "This profile is"
    under_pd = f" (under PD, {errors.pd[0]:.0%} and {errors.pd[1]:.0%})" if errors.pd else ""
    statement += (
        f" off by a median of {errors.tpot:.0%} in TPOT and {errors.ttft:.0%} in TTFT{under_pd}, "
        f"on {errors.basis}."
    )
    return Accuracy(
        statement=statement,
        ttft_error=errors.ttft,
        tpot_error=errors.tpot,
        pd_errors=errors.pd,
        max_context_tokens=errors.max_context_tokens,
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
