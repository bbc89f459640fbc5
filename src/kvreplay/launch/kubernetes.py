"""What the manifests of Dynamo and llm-d have in common."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from kvreplay.errors import UsageError
from kvreplay.experiment.command import word_of
from kvreplay.files.saved import MANIFEST_START
from kvreplay.launch.abilities import ENGINES
from kvreplay.launch.checkpoint import Checkpoint
from kvreplay.launch.server import STORE_FOLDER, Server

Resource = dict[str, Any]
GPU_LABEL = "kvreplay/gpu"
_OWN_GIB = 8  # of RAM for each GPU, beside any host cache
TOKEN_FROM = [{"secretRef": {"name": "hf-token-secret", "optional": True}}]


def check_checkpoint(checkpoint: Checkpoint) -> None:
    """Kubernetes expands `$(NAME)` in arguments, and Dynamo's operator can pass them to a shell."""
    if checkpoint.is_local or not re.fullmatch(r"[\w./@+-]+", checkpoint.name, re.ASCII):
        raise UsageError(
            f"a pod cannot load {checkpoint.name}: give --checkpoint, with a hub name or a path in "
            "the image, of letters, digits and ./@+-_"
        )


def slug(name: str) -> str:
    """A valid Kubernetes name, short enough for the suffixes that operators add."""
    words = re.sub("[^a-z0-9]+", "-", name.rpartition("/")[2].lower())
    return f"kv-{words}"[:24].rstrip("-")


def resource(api: str, kind: str, name: str, **fields: Any) -> Resource:
    return {"apiVersion": api, "kind": kind, "metadata": {"name": name}, **fields}


def arguments(words: Iterable[object]) -> list[str]:
    return list(map(word_of, words))


def memory_gib(server: Server) -> int:
    """One pod's RAM. A host cache may lie in its shared memory."""
    deployment = server.deployment
    gpus = deployment.gpus // deployment.nodes
    return math.ceil(server.host_bytes / deployment.nodes / 2**30) + _OWN_GIB * gpus


def engine_pod(
    server: Server, others: list[Server], name: str, container: Mapping[str, Any]
) -> Resource:
    """A pod's spec. `container` has the name, the image, the command and any `env`."""
    deployment, names = server.deployment, ENGINES[server.engine].environment(server)
    vendor = "amd" if deployment.gpu.family == "cdna" else "nvidia"
    gpus = {f"{vendor}.com/gpu": str(deployment.gpus // deployment.nodes)}
    own = {**container, "envFrom": TOKEN_FROM, "resources": {"limits": gpus}}
    if server.host_bytes:
        own["resources"]["requests"] = {"memory": f"{memory_gib(server)}Gi"}
    env = [{"name": key, "value": value} for key, value in names.items()]
    if env := [*own.pop("env", ()), *env]:
        own["env"] = env
    pod: Resource = {"containers": [own]}
    if len({each.deployment.gpu for each in others}) > 1:
        pod["nodeSelector"] = {GPU_LABEL: slug(deployment.gpu.name).removeprefix("kv-")}
    if store := server.store:
        claim = {"persistentVolumeClaim": {"claimName": f"{name}-store"}}
        mount(pod, "store", STORE_FOLDER, claim if store.shared else {"emptyDir": {}})
    return pod


def mount(pod: Resource, name: str, path: str, source: Resource) -> None:
    pod.setdefault("volumes", []).append({"name": name, **source})
    pod["containers"][0].setdefault("volumeMounts", []).append({"name": name, "mountPath": path})


def shared_store(server: Server, name: str) -> list[Resource]:
    if not (server.store and server.store.shared):
        return []
    size = {"requests": {"storage": f"{math.ceil(server.store_bytes / 2**30)}Gi"}}
    spec = {"accessModes": ["ReadWriteMany"], "resources": size}
    return [resource("v1", "PersistentVolumeClaim", f"{name}-store", spec=spec)]


def as_yaml(*resources: Resource) -> str:
    import yaml

    class Plain(yaml.SafeDumper):
        def ignore_aliases(self, data: Any) -> bool:
            return True

    Plain.add_representer(
        str,
        lambda dumper, text: dumper.represent_scalar(
            "tag:yaml.org,2002:str", text, "|" if "\n" in text else None
        ),
    )
    return str(yaml.dump_all(resources, Dumper=Plain, sort_keys=False, width=1000))


def manifest(release: str, resources: list[Resource]) -> str:
    return f"{MANIFEST_START} for {release}.\n{as_yaml(*resources)}"
