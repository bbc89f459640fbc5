"""A request's seconds according to a user's `CostModel`."""

import numpy as np
from numpy.typing import ArrayLike

from kvreplay.cost.cost import Cost, Phase
from kvreplay.cost.deployment import Deployment
from kvreplay.interfaces import CostModel, Step
from kvreplay.serving.plugin_timer import plugin_seconds


class PluginCost(Cost):
    """FLOPs and bytes are the roofline's."""

    def __init__(self, deployment: Deployment, plugin: CostModel) -> None:
        super().__init__(deployment, "roofline")
        self.plugin = plugin

    def prefill(self, context: ArrayLike, cached: ArrayLike) -> Phase:
        budget = self.deployment.max_batch_tokens
        pairs = zip(np.asarray(context).tolist(), np.asarray(cached).tolist(), strict=True)
        seconds = [
            sum(
                self._ask(request, ((done, min(budget, n - done)),), 0, 0)
                for done in range(min(hit, n - 1), n, budget)
            )
            for request, (n, hit) in enumerate(pairs)
        ]
        return super().prefill(context, cached)._replace(seconds=np.array(seconds))

    def decode(self, prompt: ArrayLike, output: ArrayLike) -> Phase:
        """Asks once for each context at which some request decodes."""
        first = np.asarray(prompt)
        last = first + np.maximum(np.asarray(output) - 1, 0)
        asker = np.full(last.max() + 1, -1)
        for request, (low, high) in enumerate(zip(first.tolist(), last.tolist(), strict=True)):
            asker[low + 1 : high + 1] = request
        step_s = np.zeros(len(asker))
        for context in np.flatnonzero(asker >= 0).tolist():
            step_s[context] = self._ask(int(asker[context]), (), 1, context)
        elapsed_s = np.cumsum(step_s)
        return super().decode(prompt, output)._replace(seconds=elapsed_s[last] - elapsed_s[first])

    def _ask(
        self, request: int, prefills: tuple[tuple[int, int], ...], decodes: int, context: int
    ) -> float:
        step = Step(prefills, decodes, context, self.deployment.gpus)
        return plugin_seconds(self.plugin, step, request)
