"""The options of `kvreplay probe`."""

from typing import Annotated

from kvreplay.config.options import Options, Topic


class ProbeOptions(Options, frozen=True, kw_only=True):
    device: Annotated[str, Topic.COMMON("cpu, cuda or cuda:N.")] = "cpu"
    backend: Annotated[
        str | None, Topic.COMMON("numpy or torch. [default: numpy on cpu, else torch]")
    ] = None
    dtype: Annotated[
        str | None,
        Topic.COMMON("fp32; with torch also bf16 or fp16. [default: fp32 on cpu, else bf16]"),
    ] = None
    repeats: Annotated[
        int, Topic.COMMON("Timed calls of each operation, as time allows.", ge=3, le=1000)
    ] = 7
    time_limit: Annotated[
        str | float, Topic.COMMON("Operations that would end after this are skipped.", "TIME")
    ] = "25s"
    like: Annotated[
        str | None,
        Topic.COMMON("A GPU whose links and FP8 and FP4 speed-ups complete the saved file.", "GPU"),
    ] = None
