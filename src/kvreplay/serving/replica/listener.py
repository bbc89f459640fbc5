"""How a scheduler tells plug-ins what happens to its requests."""

# Compiled by mypyc.
from typing import Final

from mypy_extensions import i64

from kvreplay.serving.replica.sequence import Sequence

# The kinds of `interfaces.Event`.
ON_ADMITTED: Final = "admitted"
ON_FIRST_TOKEN: Final = "first_token"
ON_FINISHED: Final = "finished"
ON_PREEMPTED: Final = "preempted"
ON_RESTARTED: Final = "restarted"
ON_ABORTED: Final = "aborted"
ON_TICK: Final = "tick"
# Only the program that drives an open cluster hears these.
ON_REJECTED: Final = "rejected"
ON_SHED: Final = "shed"
ON_TOKEN: Final = "token"
ON_PREFILLED: Final = "prefilled"  # of one whose decode replica the driver has yet to name


class Listener:
    def hear(self, kind: str, sequence: Sequence, now: i64) -> None:
        raise NotImplementedError
