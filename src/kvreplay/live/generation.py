"""A simulated request, as the HTTP call that waits for its tokens sees it."""

import asyncio
from dataclasses import dataclass, field

from kvreplay.cache.extent import NONE
from kvreplay.live.refusals import Refusal
from kvreplay.live.tokens import ServedPrompt


class Wakeup:
    """Wakes one waiter. Lighter than `asyncio.Event`, which matters at a wake for each token."""

    def __init__(self) -> None:
        self.has_client_left = False
        self._waiter: asyncio.Future[float | None] | None = None

    def wait(self) -> "asyncio.Future[float | None]":
        """Gives the time at which a token was due, if that is what wakes it."""
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def wake(self, due_s: float | None = None) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(due_s)


@dataclass(slots=True, eq=False)
class Generation:
    """One choice of a call, and its progress. Times are simulated."""

    prompt: ServedPrompt
    length: int
    is_capped: bool  # by `max_tokens`
    received_s: float
    wakeups: list[Wakeup] = field(default_factory=list)
    request: int = NONE
    shift_s: float = 0.0  # from when the simulation took it to when it was received
    prefilled_on: int = NONE  # a replica
    cached_tokens: int = 0
    is_prefilled: bool = False  # and it waits, or waited, to be told where to decode
    generated: int = 0  # in this attempt
    most_generated: int = 0  # in any
    last_token_s: float = 0.0
    due: int = 0  # the tokens that have passed the front end
    failure: Refusal | None = None

    def wake(self, due_s: float | None = None) -> None:
        for each in self.wakeups:
            each.wake(due_s)
