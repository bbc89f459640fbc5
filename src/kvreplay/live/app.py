"""The routes of every port. A call's port says which replica it is for."""

import asyncio
from collections.abc import Callable
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from kvreplay.errors import KvreplayError
from kvreplay.live.cluster import LiveCluster
from kvreplay.live.generating import Generator
from kvreplay.live.metrics import RankLoad, Scrape
from kvreplay.live.refusals import Refusal
from kvreplay.live.tokens import Prompter
from kvreplay.serving.events import DECODE_POOL

_IS_CHAT = {"/v1/chat/completions": True, "/v1/completions": False}


class Endpoints:
    """An ASGI application."""

    def __init__(
        self, cluster: LiveCluster, prompter: Prompter, models: tuple[str, ...], ports: list[int]
    ) -> None:
        """`ports` are the replicas'. Any other is the front door."""
        self._cluster, self._models = cluster, models
        self._engine = cluster.experiment.engine.name
        self._replica_at = {port: replica for replica, port in enumerate(ports)}
        self.generator = Generator(cluster, prompter, models)
        self._of_replica: dict[str, Callable[[int], Any]] = {
            "/metrics": self._metrics,
            "/get_load": self._load,
            "/kv_event_sources": self._event_sources,
            **dict.fromkeys(("/server_info", "/get_server_info"), self._server_info),
            **dict.fromkeys(("/model_info", "/get_model_info"), self._model_info),
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, path = Request(scope, receive), scope["path"].rstrip("/")
        replica = self._replica_at.get(scope["server"][1])
        try:
            if path in _IS_CHAT:
                _expect(request, "POST")
                return await self.generator.answer(request, send, replica, _IS_CHAT[path])
            answer = await self._answer(request, path, replica)
        except Refusal as refusal:
            self._cluster.refused[refusal.status] += path in _IS_CHAT
            answer = JSONResponse(refusal.body(self._engine), refusal.status)
        except KvreplayError as error:  # a plug-in's, which also stops the server
            answer = JSONResponse(Refusal(str(error), 500).body(self._engine), 500)
        except (ClientDisconnect, asyncio.CancelledError):  # cancelled as the server stops
            return None
        response = answer if isinstance(answer, Response) else JSONResponse(answer)
        await response(scope, receive, send)

    async def _answer(self, request: Request, path: str, replica: int | None) -> Any:
        if (api := path.removesuffix("/render")) in _IS_CHAT:
            _expect(request, "POST")
            ask, prompts, _ = await self.generator.read(request, _IS_CHAT[api])
            rendered = [{"token_ids": each.tokens.tolist()} for each in prompts[:: ask.fields.n]]
            return rendered[0] if ask.is_chat else rendered
        if path not in ("/health", "/health_generate", "/v1/models", *self._of_replica):
            raise Refusal("Not Found", 404)
        _expect(request, "GET", "HEAD")
        self._cluster.catch_up()
        if replica is not None:
            self._cluster.require_running(replica)
        if path == "/v1/models":
            return {"object": "list", "data": list(map(self._model, self._models))}
        if path.startswith("/health"):
            return Response()
        if replica is None:
            raise Refusal(f"Each replica has its own {path}; this is the front door.", 404)
        return self._of_replica[path](replica)

    def _model(self, name: str) -> dict[str, Any]:
        named = {"id": name, "object": "model", "created": 0, "root": self._models[0]}
        return named | {"owned_by": self._engine, "max_model_len": self._cluster.context_tokens}

    def _loads(self, replica: int) -> list[RankLoad]:
        cluster, loads = self._cluster, []
        for rank in cluster.machines[replica].ranks:
            view, place = cluster.views[rank.pool], rank.place
            used = view.kv_used(place, cluster.simulated.events.now)
            sizes = view.capacity_blocks, view.block_size
            loads.append(RankLoad(view.running(place), view.left_waiting(place), used, *sizes))
        return loads

    def _metrics(self, replica: int) -> Response:
        tally = self._cluster.tallies[replica]
        scrape = Scrape(self._engine, self._models[0], tally, self._loads(replica))
        return Response(scrape.text(), headers={"content-type": CONTENT_TYPE_LATEST})

    def _load(self, replica: int) -> Any:
        loads = self._loads(replica)
        if self._engine == "vllm":
            return {"load": sum(each.running + each.waiting for each in loads)}
        return [
            {
                "dp_rank": rank,
                "num_reqs": each.running + each.waiting,
                "num_waiting_reqs": each.waiting,
                "num_tokens": each.used_blocks * each.block_size,
            }
            for rank, each in enumerate(loads)
        ]

    def _event_sources(self, replica: int) -> Any:
        if self._cluster.kv_events is None:
            raise Refusal("KV events are off; --kv-events-port turns them on.", 404)
        return self._cluster.kv_events.sources(replica)

    def _server_info(self, replica: int) -> Any:
        cluster, loads = self._cluster, self._loads(replica)
        pool = cluster.machines[replica].ranks[0].pool
        role = "decode" if pool == DECODE_POOL else "prefill"
        return {
            **dict.fromkeys(("model_id", "model_path", "served_model_name"), self._models[0]),
            "version": cluster.experiment.engine.release,
            "dp_size": len(loads),
            "disaggregation_mode": role if self.generator.handshakes.is_split else "null",
            "kv_block_size": loads[0].block_size,
            "max_total_tokens": loads[0].blocks * loads[0].block_size,
            "max_running_requests": cluster.simulated.spec.pools[pool].max_seqs,
        }

    def _model_info(self, _replica: int) -> Any:
        return {"model_path": self._models[0], "is_generation": True}


def _expect(request: Request, *methods: str) -> None:
    if request.method not in methods:
        raise Refusal("Method Not Allowed", 405)
