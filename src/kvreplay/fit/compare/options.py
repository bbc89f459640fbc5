"""What a log adds to the options of `run`, and which of those mean nothing for it."""

from typing import Annotated

from kvreplay.config.options import Options, Topic

# A log has no target.
TARGETS = ("slo_ttft", "slo_tpot", "attainment", "window", "price")


class SentOptions(Options, frozen=True, kw_only=True):
    sent: Annotated[
        str | None,
        Topic.FILES("The file is a load generator's results, of sending this trace.", "TRACE"),
    ] = None
