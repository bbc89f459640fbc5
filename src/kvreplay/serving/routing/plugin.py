"""Runs a user's `Router`."""

# Compiled by mypyc.
from operator import index

from mypy_extensions import i64

from kvreplay.arrays import Ints
from kvreplay.interfaces import ReplicasView, Router
from kvreplay.plugins import failure, illegal
from kvreplay.serving.replica.sequence import Sequence
from kvreplay.serving.routing.routers import PoolRouter
from kvreplay.serving.routing.view import RouterView
from kvreplay.vectors import as_array, filled


class PluginRouter(PoolRouter):
    """The user's arrays share the view's memory, so nothing is copied for a request."""

    def __init__(self, view: RouterView, plugin: Router) -> None:
        super().__init__(view)
        self.plugin = plugin
        self.pending: Sequence | None = None  # being routed, and not yet looked up in the caches
        self.now: i64 = 0
        self.cached_tokens = filled(view.size, 0)
        self.cached_array = as_array(self.cached_tokens)
        self.replicas = ReplicasView(
            as_array(view.requests),
            as_array(view.prefill_tokens),
            as_array(view.blocks),
            view.block_size,
            self.look_up,
        )

    def look_up(self) -> Ints:
        """Only a plug-in that reads `cached_tokens` pays for this."""
        view, sequence = self.view, self.pending
        if sequence is not None:
            self.pending = None
            hits, prompt = view.exact_hits(sequence, self.now), sequence.num_prompt_tokens
            for place in range(view.size):
                self.cached_tokens[place] = min(hits[place] * view.block_size, prompt)
        return self.cached_array

    def route(self, sequence: Sequence, now: i64) -> i64:
        self.pending, self.now = sequence, now
        try:
            answer: object = self.plugin.route(sequence.as_request(), self.replicas)
        except Exception as error:
            raise failure(self.plugin, sequence.request, error) from error
        self.pending = None
        place = _whole(answer)
        if not 0 <= place < int(self.view.size):
            raise illegal(self.plugin, sequence.request, answer, f"0 to {self.view.size - 1}")
        return place


def _whole(answer: object) -> int:
    try:
        return -1 if isinstance(answer, bool) else index(answer)  # type: ignore[arg-type]
    except TypeError:
        return -1
