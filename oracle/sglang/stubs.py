"""Stands in for the GPU, vision and grammar packages that SGLang imports and never calls here."""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from unittest.mock import MagicMock

PACKAGES = {
    "compressed_tensors",
    "dill",
    "gguf",
    "jsonschema",
    "referencing",
    "sentencepiece",
    "sgl_kernel",
    "sglang.srt.managers.multimodal_processor",
    "torchvision",
    "triton",
}


class Stub(ModuleType):
    __version__ = "3.6.0"

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        is_class = name[0].isupper() and not name.isupper()
        value = Anything(name, (), {"__init__": ignore}) if is_class else MagicMock(name=name)
        setattr(self, name, value)
        return value


class Anything(type):
    """A class that can be subclassed, and has any constant."""

    def __getattr__(cls, name: str) -> object:
        if not name.isupper():
            raise AttributeError(name)
        return name


def ignore(*_: object, **__: object) -> None:
    pass


class Stubs(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        is_stub = name in PACKAGES or name.split(".")[0] in PACKAGES
        return ModuleSpec(name, self, is_package=True) if is_stub else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return Stub(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def install() -> None:
    """PyTorch and Transformers look first, so that they know these packages to be missing."""
    import torch._dynamo
    import torch._inductor.runtime.triton_compat  # noqa: F401
    from transformers.utils import is_torchvision_available

    is_torchvision_available()
    sys.meta_path.insert(0, Stubs())
    import triton.runtime.driver

    triton.runtime.driver.active.get_current_target().backend = "cpu"
