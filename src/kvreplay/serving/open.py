"""The cluster of `simulate`, given its requests one at a time by a program that drives it.

Between calls it rests where an instant's arrivals come: after the steps that end then, and before
those that start. So requests that are submitted at one time are scheduled together.
"""

# Compiled by mypyc.
from array import array
from collections.abc import Callable
from typing import Any

import numpy as np

from kvreplay.arrays import Ints, Prompts
from kvreplay.cache.extent import NONE
from kvreplay.cache.vectors import as_array
from kvreplay.plugins.interfaces import Event
from kvreplay.progress import ignore_progress
from kvreplay.serving import moves
from kvreplay.serving.blocks import engine_block_size
from kvreplay.serving.clock import TICKS_PER_NS
from kvreplay.serving.cluster import SimulatedCluster
from kvreplay.serving.events import DRIVER
from kvreplay.serving.replica.listener import ON_ADMITTED
from kvreplay.serving.replica.sequence import RequestRow
from kvreplay.serving.routing.control import Command
from kvreplay.serving.routing.news import AtOnce
from kvreplay.serving.simulate import Simulator
from kvreplay.serving.spec import Classes, ClusterSpec, Outcome, Watch, Workload
from kvreplay.serving.submitted import Submission, Submitted
from kvreplay.trace.model import Trace

FEWEST_TO_FORGET = 1 << 18  # blocks


class OpenCluster:
    def __init__(
        self,
        spec: ClusterSpec,
        block_size: int,
        watch: Watch,
        classes: Classes | None,
        tell: Callable[[Event], None],
        tells_tokens: bool = False,
        forgets: bool = False,
    ) -> None:
        """With `forgets`, the ids of prefixes that have left every cache are not kept."""
        size = engine_block_size(spec, block_size) if spec.pools[0].hybrid else None
        self.submitted = Submitted(block_size, size, classes.slos if classes else (watch.slo,))
        none: Ints = np.empty(0, dtype=np.int64)
        prompts = Prompts(none, none, none, none, none, none)
        workload = Workload(prompts, block_size, none, none, none, none, classes=classes)
        self.simulator = simulator = Simulator(workload, spec, watch, self.submitted.facts)
        self.cluster, self._past = simulator.cluster, simulator.past
        self._clusters = [self.cluster, self._past.copy] if self._past else [self.cluster]
        # A directory also has chains for replies, so it numbers the tree's chains in its own way.
        self.chains = array("q")
        priorities = classes.priorities if classes else (0,)
        self._levels = [sorted(set(priorities)).index(each) for each in priorities]
        self._forgets = forgets
        self._forget_at = 0
        self.fewest_to_forget = FEWEST_TO_FORGET
        self.has_forgotten = False
        for cluster in self._clusters:
            cluster.arrivals.expects_more = True
        self.listener = listener = AtOnce(tell, self.cluster.reporter, ON_ADMITTED)
        self.cluster.listeners.append(listener)
        simulator.dispatcher.driver = listener
        for rank in self.cluster.ranks:
            rank.scheduler.listeners.append(listener)
            rank.scheduler.token_listener = listener if tells_tokens else None
        self.advance(0)

    @property
    def now(self) -> int:
        return self.cluster.events.now

    def next_time(self) -> int | None:
        """The next whole nanosecond by which something happens."""
        events, is_idle = self.cluster.events, self.cluster.arrivals.num_open == 0
        if events.size == 0 or (is_idle and not self.cluster.calls):
            return None
        return -(-max(events.next_time(), events.now + 1) // TICKS_PER_NS) * TICKS_PER_NS

    def advance(self, time: int) -> None:
        self.cluster.run_through(self.cluster.call_at(time, DRIVER, _nothing))
        if self._past:
            self._past.catch_up()

    def obey(self, command: Command) -> Any:
        """Now, and then all that it causes in this instant."""
        if past := self._past:
            past.copy.call_at(self.now, DRIVER, lambda: command(past.copy))
        answer = command(self.cluster)
        self.advance(self.now)
        return answer

    def submit(self, given: Submission, replica: int = NONE) -> int:
        request, had_ids = len(self.submitted), self.submitted.has_ids
        blocks, has_ids = self.submitted.add(given), self.submitted.has_ids
        known = self.submitted.conversation[request], replica, self._levels[given.request_class]
        lengths = int(given.input_tokens), int(given.output_tokens)
        row = RequestRow(*lengths, self._entered(blocks.chain), *blocks[1:], *known)
        for cluster in self._clusters:
            cluster.requests.add(row)
            cluster.recorder.add(given.request_class)
        if request == 0:
            self.simulator.start_meter(self.now)

        def arrive(cluster: SimulatedCluster) -> None:
            for rank in cluster.ranks if has_ids and not had_ids else ():
                rank.kv_cache.caches_prefixes = rank.kv_cache.footprint.caches_prefixes
            cluster.submit(request)

        self.obey(arrive)
        limit = max(self.fewest_to_forget, self._forget_at)
        if self._forgets and self.submitted.tree.blocks > limit:
            self._forget()
        return request

    def decode(self, request: int, given: Submission, rank: int) -> None:
        """One that has been prefilled, and was placed with no decode rank, gets this reply."""
        blocks, placed = self.submitted.set_reply(request, given), self.simulator.dispatcher.placed
        placed[request], chain = (placed[request][0], rank), self._entered(blocks.chain)

        def go_on(cluster: SimulatedCluster) -> None:
            sequence, now = cluster.stranded.pop(request), cluster.events.now
            cluster.requests.set_reply(sequence, given.output_tokens, chain, blocks.with_reply)
            cluster.route(sequence, now)

        self.obey(go_on)

    def abort(self, request: int) -> None:
        self.obey(lambda cluster: moves.abort(cluster, request))

    def finish(self, keep: tuple[str, ...]) -> tuple[Trace, Outcome]:
        """Run to the end. The trace has a tag for each name in `keep`."""
        self.obey(_expect_no_more)
        self.cluster.run(ignore_progress, "")
        outcome, requests = self.simulator.outcome(), self.cluster.requests
        prompt, output = (
            as_array(each.window) for each in (requests.input_tokens, requests.output_tokens)
        )
        return self.submitted.trace(outcome.arrival // TICKS_PER_NS, prompt, output, keep), outcome

    def _entered(self, chain: int) -> int:
        """A router looks a request up in the copy's directory, so both give it one number."""
        known, submitted = self.chains, self.submitted
        while (new := len(known)) <= chain:
            directories = [cluster.pools[0].directory for cluster in self._clusters]
            parent, number = submitted.chain_parent[new], max(len(e.holders) for e in directories)
            for each in directories:
                while len(each.holders) < number:
                    each.add_chain(NONE, 0)
                each.add_chain(
                    NONE if parent == NONE else known[parent], submitted.chain_start[new]
                )
            known.append(number)
        return NONE if chain == NONE else known[chain]

    def _forget(self) -> None:
        tree, chains = self.submitted.tree, self.chains
        holders = self.cluster.pools[0].directory.holders
        tiers = [tier for level in self.simulator.tiers for tier in level]
        needed = [self.submitted.chain[each.request] for each in self.cluster.everyone()]
        needed += [
            chain
            for chain in tree.forks.values()
            if holders[chains[chain]] or any(tier.has_any(chains[chain]) for tier in tiers)
        ]
        before = tree.blocks
        tree.forget_all_but(needed)
        self.has_forgotten |= tree.blocks < before
        self._forget_at = 2 * tree.blocks


def _nothing() -> None:
    pass


def _expect_no_more(cluster: SimulatedCluster) -> None:
    cluster.arrivals.expects_more = False
