"""The options of `kvreplay convert` and `kvreplay synth`."""

from typing import Annotated

from msgspec import Meta

from kvreplay.config.options import Options, Topic
from kvreplay.config.units import BARE_PERIOD, parse_seconds
from kvreplay.errors import UsageError, unknown_name
from kvreplay.trace.limits import MAX_BLOCK_SIZE

WORKLOAD_NAMES = ("agentic", "chat", "shared-prefix")
GENERATORS = ("aiperf", "vllm")
_OWN = " [default: the workload's]"


class ConvertOptions(Options, frozen=True, kw_only=True):
    start: Annotated[
        str | float | None,
        Topic.COMMON("Keep requests from this long after the first, as in 10min."),
    ] = None
    end: Annotated[
        str | float | None, Topic.COMMON("Keep requests before this long after the first.")
    ] = None
    sample: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        Topic.COMMON("Keep this share of the conversations, each whole."),
    ] = None
    regroup: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_BLOCK_SIZE)] | None,
        Topic.COMMON("Merge blocks into this size, a multiple of the trace's."),
    ] = None

    for_: Annotated[
        str | None,
        Topic.LAUNCH("Write what this load generator reads, and print its command.", "aiperf|vllm"),
    ] = None
    model: Annotated[
        str | None, Topic.LAUNCH("With --for: the name that the server has for its model.", "NAME")
    ] = None

    def __post_init__(self) -> None:
        if self.for_ is not None and self.for_.lower() not in GENERATORS:
            raise unknown_name("--for", self.for_, GENERATORS)
        if self.model is not None and self.for_ is None:
            raise UsageError("--model is for the command that --for prints")
        start_s, end_s = self.window_s
        if end_s <= start_s:
            raise UsageError("--end must be later than --start")

    @property
    def window_s(self) -> tuple[float, float]:
        return (
            0.0 if self.start is None else parse_seconds(self.start, "--start", BARE_PERIOD),
            float("inf") if self.end is None else parse_seconds(self.end, "--end", BARE_PERIOD),
        )


class SynthOptions(Options, frozen=True, kw_only=True):
    workload: Annotated[str, Topic.COMMON(f"One of {', '.join(WORKLOAD_NAMES)}.")] = "agentic"
    conversations: Annotated[int, Topic.COMMON("How many there are.", ge=1, le=10**7)] = 270
    duration: Annotated[str | float, Topic.COMMON("They start within this time.")] = "600s"
    turns: Annotated[
        Annotated[float, Meta(ge=1, le=1000)] | None,
        Topic.COMMON("Mean requests in a conversation." + _OWN),
    ] = None
    prefixes: Annotated[
        Annotated[int, Meta(ge=1, le=10**6)] | None,
        Topic.COMMON("Distinct system prompts or shared documents." + _OWN),
    ] = None
    prefix_tokens: Annotated[
        Annotated[int, Meta(ge=0, le=10**6)] | None, Topic.COMMON("Tokens in each." + _OWN)
    ] = None
    subagents: Annotated[
        float, Topic.COMMON("The share of tool calls that start 1 to 3 sub-agents.", ge=0, le=1)
    ] = 0.0
    parallel_calls: Annotated[
        float, Topic.COMMON("The share that make 2 to 4 calls at once, on that prompt.", ge=0, le=1)
    ] = 0.0
    block_size: Annotated[
        int, Topic.COMMON("Tokens that one block id stands for.", ge=1, le=MAX_BLOCK_SIZE)
    ] = 512
    seed: Annotated[int, Topic.COMMON("The same seed gives the same bytes.", ge=0)] = 0

    def __post_init__(self) -> None:
        if self.workload.lower() not in WORKLOAD_NAMES:
            raise unknown_name("workload", self.workload, WORKLOAD_NAMES)
        if (self.subagents or self.parallel_calls) and self.workload.lower() != "agentic":
            raise UsageError("--subagents and --parallel-calls are for --workload agentic")
        if self.subagents + self.parallel_calls > 1:
            raise UsageError(
                "--subagents and --parallel-calls: expected shares that add up to 1 or less"
            )
        parse_seconds(self.duration, "--duration", BARE_PERIOD)
