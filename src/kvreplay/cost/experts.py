"""What routed experts cost, and the exchange of tokens among data-parallel ranks."""

import math

import numpy as np

from kvreplay.arrays import Floats
from kvreplay.cost.catalogue.layers import Experts
from kvreplay.cost.collectives import Links, kernel_name
from kvreplay.cost.dtypes import activation_bytes, weight_bytes
from kvreplay.cost.sharding import Sharding
from kvreplay.cost.timing import ACTIVATION_BYTES, KernelTimes, Size
from kvreplay.cost.weights import expert_inputs, expert_parameters
from kvreplay.cost.work import Phase

# An assumption, for the busiest rank against the mean once a balancer has placed the experts.
_BALANCED_LOAD = 1.1
# Wide EP's share of the network's rate. DeepEP's README reports 39 to 58 GB/s on cards of 50.
_WIDE_NETWORK_SHARE = 0.85


def experts_touched(experts: Experts, tokens: Floats) -> Floats:
    """The distinct experts of a layer that so many tokens are expected to pick."""
    missed_by_one = 1 - experts.active / experts.count
    missed: Floats = np.power(missed_by_one, np.minimum(tokens, all_touched(experts)))
    return experts.count * (1 - missed)


def all_touched(experts: Experts) -> int:
    """The tokens that leave an expert idle with a chance below a float's precision."""
    return math.ceil(40 * experts.count / experts.active)


def busiest_ranks_experts(slots: int, touched: Floats, ep: int) -> Floats:
    """The expected greatest of `ep` counts of touched experts, each about normal."""
    mean = touched / ep
    variance = mean * np.maximum(0, 1 - touched / slots) * (1 - 1 / ep)
    # The greatest of n normal values tends to sqrt(2 ln n) deviations above the mean, but slowly:
    # it is 0.70 of that at n = 8 and 0.85 at n = 256. The larger share errs towards a slower step.
    spread: Floats = 0.85 * np.sqrt(2 * math.log(ep) * variance)
    return np.minimum(mean + spread, math.ceil(slots / ep))


def direct_exchange_s(links: Links, ranks: int, active: Size, *token_bytes: Floats) -> Floats:
    """Dispatch and combine, with a copy of each token for each of its `active` experts."""
    seconds: Floats = np.sum([links.exchange_s(ranks, active * each) for each in token_bytes], 0)
    return seconds


class ExpertCosts:
    """The cost of the routed experts in `layers` layers that are alike."""

    def __init__(
        self, experts: Experts, layers: int, sharding: Sharding, timing: KernelTimes
    ) -> None:
        self.experts, self.layers, self.sharding, self.timing = experts, layers, sharding, timing
        self.inputs = expert_inputs(sharding.model, experts)
        self.parameters = layers * expert_parameters(sharding.model, experts)
        self.slots = sharding.expert_slots(experts)

    def compute(self, tokens: Floats, group: Floats) -> Phase:
        """Each context-parallel group has `group` of the step's tokens."""
        sharding, timing, dtype = self.sharding, self.timing, self.experts.dtype
        token_flops = 2 * self.experts.active * self.parameters
        token_bytes = self.layers * 2 * sharding.model.hidden_size * ACTIVATION_BYTES
        group_bytes = self._touched(group) * (self.parameters * weight_bytes(dtype))
        group_bytes += group * (token_bytes * sharding.attention_tp)
        seconds = np.maximum(
            group * timing.compute_s(token_flops / sharding.tp, dtype),
            group_bytes * timing.memory_s(1 / sharding.tp),
        )
        if timing.profile:
            seconds = np.maximum(seconds, self._likely_s(group))
        flops = tokens * token_flops
        return Phase(flops, group_bytes * sharding.cp, seconds, flops * timing.bf16_share(dtype))

    def exchange_s(self, rows: Floats, decoding: bool) -> Floats:
        """A rank sends its `rows` tokens in the type that the experts multiply, and gets the
        results back in 16 bits.
        """
        sharding, tp = self.sharding, self.sharding.tp
        links = self.timing.links(kernel_name(reduces=False, ranks=tp))
        # A token goes once to each rank that holds a part of any of its experts.
        ranks_reached = self._reached(sharding.ep) * tp / sharding.ep
        gpu = self.timing.gpu
        sent = rows * (self.inputs * activation_bytes(gpu.compute_dtype(self.experts.dtype)))
        returned = rows * (self.inputs * ACTIVATION_BYTES)
        near = min(tp, links.gpus_per_node)
        copies = ranks_reached * (near - 1) / tp, ranks_reached * (tp - near) / tp
        if sharding.is_wide and decoding and self.timing.profile:
            # DeepEP's low-latency kernels send it straight to each of its experts.
            links = self.timing.links("all_to_experts")
            return self.layers * direct_exchange_s(links, tp, self.experts.active, sent, returned)
        if sharding.is_wide:
            # It crosses the network once for each other node, which passes it on to its ranks.
            nodes = math.ceil(tp / near)
            copies = ranks_reached * (near - 1) / near, self._reached(nodes) * (nodes - 1) / nodes
        if sharding.is_wide and self.timing.profile:
            share = min(1.0, _WIDE_NETWORK_SHARE / self.timing.engine.link_scale)
            links = links._replace(far_bytes_per_s=gpu.network_bytes_per_s * share)
        return self.layers * (links.send_s(tp, sent, *copies) + links.send_s(tp, returned, *copies))

    def _reached(self, places: int) -> float:
        """How many of `places` ranks or nodes a token's experts are expected to lie in."""
        return places * (1 - (1 - 1 / places) ** self.experts.active)

    def _touched(self, tokens: Floats) -> Floats:
        """The expert slots that are read. A replicated expert's tokens spread over its slots."""
        spread = experts_touched(self.experts, tokens) * (self.slots / self.experts.count)
        return np.minimum(spread, tokens * self.experts.active)

    def _likely_s(self, tokens: Floats) -> Floats:
        """Real tokens favour some experts: fewer are read, and the ranks' loads differ."""
        sharding, engine, ep = self.sharding, self.timing.engine, self.sharding.ep
        load = min(ep, 1 + engine.expert_skew * math.log2(ep))
        if sharding.is_wide:
            load = min(load, _BALANCED_LOAD)
        touched = self._touched(tokens**engine.routing_exponent)
        gated_width = self.parameters / (self.layers * 3 * self.inputs)  # of as many weights
        return self.timing.experts_s(
            self.experts.dtype,
            self.layers,
            rows=tokens * (self.experts.active * load / ep),
            touched=busiest_ranks_experts(self.slots, touched, ep),
            hidden=self.inputs,
            width=gated_width * ep / sharding.tp,
        )
