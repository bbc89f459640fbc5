"""Times steps with a user's `CostModel`."""

# Compiled by mypyc.

from kvreplay.interfaces import CostModel, Step
from kvreplay.plugins import failure, illegal, number
from kvreplay.serving.batch import Batch
from kvreplay.serving.clock import ticks
from kvreplay.serving.spec import ReplicaSpec
from kvreplay.serving.timer import Timer


class PluginTimer(Timer):
    """Takes times from a user's `CostModel`; the table still says what bounds a step."""

    def __init__(self, spec: ReplicaSpec, plugin: CostModel) -> None:
        super().__init__(spec.table, spec.max_batch_tokens, lists_chunks=True)
        self.gpus: int = spec.gpus
        self.plugin = plugin
        self.front_end_s = self.front_end_token_s = self.hand_over_s = 0.0

    def price(self, batch: Batch) -> None:
        super().price(batch)
        step = Step(tuple(batch.chunks), batch.decodes, batch.context, self.gpus)
        batch.base = max(1, ticks(plugin_seconds(self.plugin, step, batch.request)))
        batch.slope = 0
        batch.steps = 1


def plugin_seconds(plugin: CostModel, step: Step, request: int) -> float:
    try:
        answer = plugin.seconds(step)
    except Exception as error:
        raise failure(plugin, request, error) from error
    seconds: float = number(plugin, request, answer)
    if not 0.0 < seconds <= 86_400.0:
        raise illegal(plugin, request, answer, "seconds above 0, and at most a day")
    return seconds
