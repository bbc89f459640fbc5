"""The blocks that enter and leave each rank's HBM, published over ZeroMQ as vLLM does."""

import time
from collections.abc import Iterator
from typing import Any

import msgspec
import zmq

from kvreplay.cache.extent import NONE
from kvreplay.errors import UsageError
from kvreplay.record.listening import address
from kvreplay.serving.cluster import SimulatedCluster
from kvreplay.trace.read.content import Tokens

# Batches kept for a subscriber that does not read. Beyond that, it sees a gap in their numbers.
_MOST_QUEUED = 1000


class KvEvents:
    """A block's hash is its place in the prefix tree, so it is the same on every replica."""

    def __init__(self, cluster: SimulatedCluster, host: str, port: int, model: str) -> None:
        self._cluster, self._directory = cluster, cluster.pools[0].directory
        self._size = cluster.pools[0].block_size
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._sockets: dict[tuple[int, int], zmq.Socket[bytes]] = {}  # by replica and rank
        self._sent: dict[tuple[int, int], int] = {}
        self._model = model
        # Of the requests under way: by chain and request, its tokens and their depth on the chain.
        self._holders: dict[int, dict[int, tuple[Tokens, int]]] = {}
        # By rank and hash: blocks whose tokens are not known, and so are in no event. They hold
        # the token of a step too many, or a plug-in brought them for a request that had ended.
        self._untold: set[tuple[int, int]] = set()
        self._chains: dict[int, list[int]] = {}  # by request
        for rank in cluster.ranks:
            rank.block_pool.changes = []
        for machine in cluster.fleet.machines:
            for number in range(len(machine.ranks)):
                self._bind((machine.number, number), host, port and port + len(self._sockets))

    def close(self) -> None:
        self._context.destroy(linger=0)

    def sources(self, replica: int) -> dict[str, dict[str, Any]]:
        """What `/kv_event_sources` answers."""
        return {
            str(number): {
                "enable_kv_cache_events": True,
                "publisher": "zmq",
                "endpoint": socket.getsockopt_string(zmq.LAST_ENDPOINT),
                "replay_endpoint": None,
                "topic": self._topic(replica),
                "encoding": "msgpack",
                "schema_version": 1,
            }
            for (own, number), socket in self._sockets.items()
            if own == replica
        }

    def began(self, request: int, tokens: Tokens) -> None:
        self.ended(request)
        chain, depth = self._cluster.requests.chain.at(request), len(tokens) // self._size
        chains = self._chains[request] = []
        while chain != NONE:
            self._holders.setdefault(chain, {})[request] = tokens, depth
            chains.append(chain)
            depth = min(depth, self._directory.start_of(chain))
            chain = self._directory.parent_of(chain)

    def ended(self, request: int) -> None:
        for chain in self._chains.pop(request, ()):
            del self._holders[chain][request]
            if not self._holders[chain]:
                del self._holders[chain]

    def publish(self) -> None:
        fleet = self._cluster.fleet
        for rank in self._cluster.ranks:
            if changes := rank.block_pool.changes:
                events = [
                    event for change in changes for event in self._events(rank.index, *change)
                ]
                changes.clear()
                replica = fleet.machine_of_rank[rank.index]
                key = replica, rank.index - rank.replica.first_rank
                batch = msgspec.msgpack.encode([time.time(), events, key[1]])
                frames = self._topic(replica).encode(), self._sent[key].to_bytes(8, "big"), batch
                self._sockets[key].send_multipart(frames)
                self._sent[key] += 1

    def _bind(self, key: tuple[int, int], host: str, port: int) -> None:
        try:
            socket = self._context.socket(zmq.PUB)
            socket.sndhwm, socket.ipv6 = _MOST_QUEUED, ":" in host
            socket.bind(address(host, port or "*", "tcp"))
        except zmq.ZMQError as error:
            self.close()
            raise UsageError(
                f"cannot publish KV events on {host}, port {port}: {error.strerror}; "
                "--kv-events-port chooses another"
            ) from None
        self._sockets[key], self._sent[key] = socket, 0

    def _topic(self, replica: int) -> str:
        return f"kv@replica-{replica}@{self._model}"

    def _events(
        self, rank: int, chain: int, start: int, end: int, came: bool
    ) -> Iterator[dict[str, Any]]:
        hashes = [_hash(chain, depth) for depth in range(start, end)]
        if not came:
            if told := [each for each in hashes[::-1] if (rank, each) not in self._untold]:
                yield {"type": "BlockRemoved", "block_hashes": told, "medium": "GPU"}
            if len(told) < len(hashes):
                self._untold -= {(rank, each) for each in hashes}
            return
        holders = self._holders.get(chain, {}).values()
        if (tokens := next((own for own, depth in holders if depth >= end), None)) is None:
            self._untold |= {(rank, each) for each in hashes}
            return
        while chain != NONE and self._directory.start_of(chain) >= start:
            chain = self._directory.parent_of(chain)
        yield {
            "type": "BlockStored",
            "block_hashes": hashes,
            "parent_block_hash": None if chain == NONE else _hash(chain, start - 1),
            "token_ids": tokens[start * self._size : end * self._size].tolist(),
            "block_size": self._size,
            "lora_id": None,
            "medium": "GPU",
            "lora_name": None,
        }


def _hash(chain: int, depth: int) -> int:
    return (chain + 1) << 28 | depth
