"""An engine's rules, read from the TOML file of its name."""

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec import structs

from kvreplay.errors import unknown_name

if TYPE_CHECKING:
    from kvreplay.cost.profile import Profile

_FOLDER = Path(__file__).parent

DEFAULT_ENGINE = "vllm"
ENGINES = tuple(sorted(path.stem for path in _FOLDER.glob("*.toml")))


class EngineRules(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    scheduler: str  # a key of `serving.simulate.SCHEDULERS`
    prefills_in_graphs: bool  # small prefills run in CUDA graphs, with no time to launch kernels

    def adapt(self, profile: "Profile") -> "Profile":
        """The cost profile as this engine would run it."""
        if self.prefills_in_graphs:
            return profile
        return structs.replace(profile, engine=structs.replace(profile.engine, graph_tokens=0))


@cache
def engine_rules(name: str) -> EngineRules:
    if name.lower() not in ENGINES:
        raise unknown_name("--engine", name, ENGINES)
    return msgspec.toml.decode((_FOLDER / f"{name.lower()}.toml").read_bytes(), type=EngineRules)
