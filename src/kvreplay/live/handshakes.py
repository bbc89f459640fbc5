"""Where a call's requests run: where the router says, at its own replica, or by a PD hand-shake."""

import asyncio
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

from kvreplay.cache.extent import NONE
from kvreplay.live.ask import Ask, TransferParams
from kvreplay.live.cluster import LiveCluster
from kvreplay.live.generation import Generation, Wakeup
from kvreplay.live.refusals import STOPPING, Refusal, too_long
from kvreplay.serving.events import DECODE_POOL

# The engines' defaults, in simulated time.
LEASE_S = 30.0  # for which vLLM keeps KV that no decode replica has asked for
BOOTSTRAP_S = 300.0  # for which one of SGLang's two calls waits for the other
_LEAST_WAIT_S = 3.0  # of the wall clock, as the user's router is no faster at a --speedup


@dataclass
class ApiCall:
    ask: Ask
    choices: list[Generation]
    replica: int | None  # None at the front door
    rank: int | None  # of data-parallel attention, if it names one
    conversation: Hashable
    tags: Mapping[str, Any]
    wakeup: Wakeup
    only_prefills: bool = False
    extra: dict[str, Any] = field(default_factory=dict)  # for the body of its reply


class Handshakes:
    def __init__(self, cluster: LiveCluster) -> None:
        self._cluster, self.is_split = cluster, len(cluster.simulated.pools) > 1
        self._engine = cluster.experiment.engine.name
        self._leases: dict[str, tuple[Generation, asyncio.TimerHandle]] = {}
        self._rooms: dict[int, ApiCall] = {}

    async def place(self, call: ApiCall) -> None:
        """When it returns, `call.choices` are under way, and will wake the call."""
        self._cluster.catch_up()
        if self._cluster.has_stopped:
            raise Refusal(STOPPING, 503)
        fields = call.ask.fields
        params = fields.kv_transfer_params or TransferParams()
        of_vllm = bool(params.do_remote_decode or params.do_remote_prefill)
        if not (of_vllm or fields.bootstrap_room is not None):
            return await self._whole(call)
        engine = "vllm" if of_vllm else "sglang"
        if call.replica is None or not self.is_split:
            raise Refusal("A PD hand-shake is for the replicas of a --layout such as 1p1d.")
        if of_vllm == self._cluster.simulated.reserves_first:
            raise Refusal(f"This PD hand-shake needs replicas with --engine {engine}.")
        if len(call.choices) > 1:
            raise Refusal("A PD hand-shake takes one prompt, with n = 1.", param="n")
        decodes = self._decodes(call.replica)
        if fields.bootstrap_room is not None and not of_vllm:
            return await self._meet(call, fields.bootstrap_room, decodes)
        if decodes == bool(params.do_remote_decode):
            raise Refusal(f"Replica {call.replica} only {'decodes' if decodes else 'prefills'}.")
        return self._pull(call, params) if decodes else await self._prefill(call)

    def stop(self) -> None:
        for call in self._rooms.values():
            call.choices[0].failure = Refusal(STOPPING, 503)
            call.wakeup.wake()

    def _wall_s(self, simulated_s: float) -> float:
        return max(simulated_s / self._cluster.speedup, _LEAST_WAIT_S)

    def _decodes(self, replica: int) -> bool:
        return self._cluster.machines[replica].ranks[0].pool == DECODE_POOL

    def _rank(self, call: ApiCall) -> int:
        assert call.replica is not None
        return self._cluster.rank_of(call.replica, call.rank)

    def _start(self, call: ApiCall, generation: Generation, ranks: tuple[int, int] | None) -> None:
        generation.wakeups.append(call.wakeup)
        self._cluster.start(generation, ranks, call.conversation, call.tags)
        self._check_size(generation)

    def _check_size(self, generation: Generation) -> None:
        prompt, cluster = len(generation.prompt.tokens), self._cluster
        if not cluster.fits(prompt, generation.length):
            generation.failure = too_long(
                self._engine, prompt, generation.length, cluster.context_tokens
            )
            raise generation.failure

    async def _whole(self, call: ApiCall) -> None:
        replica, is_sglang = call.replica, self._cluster.simulated.reserves_first
        if replica is not None and self.is_split and (is_sglang or not self._decodes(replica)):
            raise Refusal(
                f"Replica {replica} is half of a PD pair. Send the request through a PD router, "
                "or to the front door."
            )
        for generation in call.choices:
            ranks = None if call.replica is None else (rank := self._rank(call), rank)
            self._start(call, generation, ranks)
            if len(call.choices) > 1:  # many long ones would stall every stream
                await asyncio.sleep(0)

    async def _prefill(self, call: ApiCall) -> None:
        """vLLM's first call. The KV stays pinned for the second."""
        (generation,), rank = call.choices, self._rank(call)
        generation.length, generation.is_capped = 1, True
        self._start(call, generation, (rank, NONE))
        while not (generation.is_prefilled or generation.failure or call.wakeup.has_client_left):
            await call.wakeup.wait()
        if generation.failure or call.wakeup.has_client_left:
            return
        name, loop = uuid4().hex, asyncio.get_running_loop()
        self._leases[name] = generation, loop.call_later(self._wall_s(LEASE_S), self._expire, name)
        # This call is answered from a stand-in, so that its end does not abort the request.
        done = Generation(generation.prompt, 1, True, generation.received_s, due=1)
        done.cached_tokens, call.choices = generation.cached_tokens, [done]
        generation.wakeups.clear()
        blocks = -(-len(generation.prompt.tokens) // self._cluster.views[0].block_size)
        call.extra["kv_transfer_params"] = {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_block_ids": [list(range(blocks))],
            "remote_engine_id": f"replica-{call.replica}",
            "remote_request_id": name,
            "remote_host": "localhost",
            "remote_port": 0,  # nothing is really sent
            "tp_size": self._cluster.experiment.pools[0].deployment.tp,
        }

    def _expire(self, name: str) -> None:
        self._cluster.drop(self._leases.pop(name)[0])

    def _pull(self, call: ApiCall, params: TransferParams) -> None:
        """vLLM's second call, which says how long the reply is."""
        (asked,), name, rank = call.choices, params.remote_request_id or "", self._rank(call)
        if name not in self._leases:
            raise Refusal(
                f"No KV is kept for this remote_request_id: it has been pulled, {LEASE_S:g} s have "
                "passed, or no prefill replica here gave it.",
                500,
            )
        generation, timer = self._leases[name]
        _check_alike(asked, generation)
        del self._leases[name]
        timer.cancel()
        call.choices, generation.wakeups = [generation], [call.wakeup]
        generation.length, generation.is_capped = asked.length, asked.is_capped
        generation.received_s = asked.received_s
        self._check_size(generation)
        self._cluster.decode(generation, rank)

    async def _meet(self, call: ApiCall, room: int, decodes: bool) -> None:
        """SGLang's two calls have one body. The later starts the request."""
        call.only_prefills = not decodes
        self._rank(call)  # refuses a replica that is not running
        if (other := self._rooms.get(room)) is None:
            with self._waiting_in(room, call):
                own = call.choices[0]
                while call.choices[0] is own and own.request == NONE and not own.failure:
                    if call.wakeup.has_client_left:
                        raise Refusal(f"No other call came for bootstrap_room {room}.", 408)
                    await call.wakeup.wait()
            return
        if other.only_prefills == call.only_prefills:
            raise Refusal(
                f"Another request waits in bootstrap_room {room}.", param="bootstrap_room"
            )
        _check_alike(call.choices[0], other.choices[0])
        del self._rooms[room]
        prefill, decode = (other, call) if decodes else (call, other)
        generation = decode.choices[0]
        generation.received_s = call.choices[0].received_s
        prefill.choices = [generation]
        generation.wakeups.append(prefill.wakeup)
        other.wakeup.wake()
        try:
            self._start(decode, generation, (self._rank(prefill), self._rank(decode)))
        except Refusal as refusal:
            generation.failure = refusal

    @contextmanager
    def _waiting_in(self, room: int, call: ApiCall) -> Iterator[None]:
        def give_up() -> None:
            message = f"No other call came for bootstrap_room {room} in {BOOTSTRAP_S:g} s."
            call.choices[0].failure = Refusal(message, 500)
            call.wakeup.wake()

        self._rooms[room] = call
        timer = asyncio.get_running_loop().call_later(self._wall_s(BOOTSTRAP_S), give_up)
        try:
            yield
        finally:
            timer.cancel()
            if self._rooms.get(room) is call:
                del self._rooms[room]


def _check_alike(one: Generation, other: Generation) -> None:
    if one.prompt.tokens.tobytes() != other.prompt.tokens.tobytes():
        raise Refusal("The two calls of this hand-shake have different prompts.")
