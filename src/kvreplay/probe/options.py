"""The options of `kvreplay probe`."""

from typing import Annotated

from msgspec import Meta

from kvreplay.config.options import Options, named


class ProbeOptions(Options, frozen=True, kw_only=True):
    device: Annotated[str, Meta(description="cpu, cuda or cuda:N.")] = "cpu"
    backend: Annotated[
        str | None, Meta(description="numpy or torch. [default: numpy on cpu, else torch]")
    ] = None
    dtype: Annotated[
        str | None,
        Meta(description="fp32; with torch also bf16 or fp16. [default: fp32 on cpu, else bf16]"),
    ] = None
    repeats: Annotated[
        int, Meta(ge=3, le=1000, description="Timed calls of each operation, as time allows.")
    ] = 7
    time_limit: Annotated[
        str | float,
        named("TIME", "Operations that would end after this are skipped."),
    ] = "25s"
    like: Annotated[
        str | None,
        named("GPU", "A GPU whose links and FP8 and FP4 speed-ups complete the saved file."),
    ] = None
