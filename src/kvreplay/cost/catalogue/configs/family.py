"""What kvreplay knows of a family of models."""

from collections.abc import Callable
from dataclasses import dataclass, field

from kvreplay.cost.catalogue.configs.config import Config, ConfigKeys
from kvreplay.cost.catalogue.configs.modules import ModuleNames
from kvreplay.cost.catalogue.layers import Layer
from kvreplay.cost.dtypes import Dtype


@dataclass(frozen=True)
class Family:
    layers: Callable[[Config], list[Layer]]  # one for each, in order, and not yet quantized
    keys: ConfigKeys = field(default_factory=ConfigKeys)
    modules: ModuleNames = field(default_factory=ModuleNames)
    lookup_parameters: Callable[[Config], int] | None = None
    lookups_on_host: bool = False  # as vLLM 0.35.0 keeps them unasked
    kv_dtype: Dtype | None = None  # if the engines keep its KV in that type unasked
