"""An engine's rules, read from the TOML file of its name."""

from functools import cache
from pathlib import Path

import msgspec
from msgspec import structs

from kvreplay.cost.profile import Profile

_FOLDER = Path(__file__).parent


class EngineRules(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    scheduler: str  # a key of `serving.simulate.SCHEDULERS`
    prefills_in_graphs: bool  # small prefills run in CUDA graphs, with no time to launch kernels

    def adapt(self, profile: Profile) -> Profile:
        """The cost profile as this engine would run it."""
        if self.prefills_in_graphs:
            return profile
        return structs.replace(profile, engine=structs.replace(profile.engine, graph_tokens=0))


# An engine without a file is taken to batch as most do, and to have none of vLLM's graphs.
_OTHER = EngineRules(scheduler="vllm", prefills_in_graphs=False)


@cache
def engine_rules(name: str) -> EngineRules:
    for path in _FOLDER.glob("*.toml"):
        if path.stem == name.lower():
            return msgspec.toml.decode(path.read_bytes(), type=EngineRules)
    return _OTHER
