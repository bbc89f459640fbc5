"""One replica, as each engine's flags need to know it."""

from collections.abc import Iterator
from typing import NamedTuple

from kvreplay.engines.rules import engine_rules
from kvreplay.experiment.replica import ReplicaModel

PORT = 8000


class Server(NamedTuple):
    role: str
    replica: ReplicaModel
    engine: str  # that is to run it
    notes: list[str]  # what the flags cannot express; each engine's module adds to it

    @property
    def nodes(self) -> int:
        deployment = self.replica.deployment
        return -(-deployment.gpus // deployment.gpu.gpus_per_host)

    @property
    def redundant_experts(self) -> int:
        sharding = self.replica.deployment.sharding
        return max(sharding.expert_slots(each) - each.count for each in sharding.model.experts)

    @property
    def has_priorities(self) -> bool:
        classes = self.replica.experiment.target.classes.values()
        return any(each.priority for each in classes)

    @property
    def host_bytes(self) -> float:
        """The host memory that the replica's KV takes, over all its GPUs."""
        replica, host = self.replica, self.replica.stores().get("host")
        if host is None or host.shared or replica.experiment.caches[0].policy == "infinite":
            return 0.0
        copies = replica.copies_in("host", engine=engine_rules(self.engine))
        return host.capacity_blocks * replica.block_bytes * copies

    def sets_limit(self, option: str) -> bool:
        """An engine's own default is left to it, as giving it can change the memory it reserves."""
        given = self.replica.deployment.options
        return given.engine != self.engine or getattr(given, option) is not None

    def host(self, number: int) -> str:
        return f"{'replica' if self.role == 'colocated' else self.role}-{number}"

    def url(self, number: int) -> str:
        return f"http://{self.host(number)}:{PORT}"

    def common_flags(self, kv_types: dict[str, str], memory_flag: str) -> Iterator[object]:
        options, kv_dtype = (
            self.replica.deployment.options,
            self.replica.deployment.sharding.kv_dtype,
        )
        yield from ("--host", "0.0.0.0", "--port", PORT)
        if kv_dtype in kv_types:
            yield from ("--kv-cache-dtype", kv_types[kv_dtype])
        else:
            self.notes.append(f"{self.engine} has no KV type that is {kv_dtype}.")
        if options.gpu_memory_utilization is not None:
            yield from (memory_flag, options.gpu_memory_utilization)
