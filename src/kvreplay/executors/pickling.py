"""Objects as bytes for a worker that can import only what is installed."""

import io
import marshal
import site
import sys
import sysconfig
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from kvreplay.errors import PluginError
from kvreplay.plugins.loading import Plugin


def dumps(value: object) -> bytes:
    """A pickle that holds the code of each plug-in, unless that comes from an installed package."""
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    try:
        pickler.dump(value)
    except Exception as error:
        if not pickler.plugin:
            raise
        raise PluginError(
            f"{pickler.plugin} cannot be sent to a worker ({error}); use --workers 1"
        ) from error
    finally:
        for module in pickler.by_value:
            cloudpickle.unregister_pickle_by_value(module)
    return stream.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.plugin = ""  # the last one met
        self.by_value: list[ModuleType] = []

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, CodeType):  # cloudpickle drops the file's name, which errors give
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, Plugin):
            self.plugin = value.name
            for module in plugin_modules(value):
                is_new = module.__name__ not in cloudpickle.list_registry_pickle_by_value()
                if is_new and is_users(module):
                    cloudpickle.register_pickle_by_value(module)
                    self.by_value.append(module)
        return super().reducer_override(value)


def plugin_modules(plugin: Plugin[Any]) -> list[ModuleType]:
    """The plug-in's module, and the user's modules whose classes and functions that imports."""
    first = sys.modules.get(plugin.source.__module__)
    found = [] if first is None else [first]
    of_shared = sys.modules.get(type(plugin.shared).__module__)
    found += [of_shared] if of_shared and of_shared is not first and is_users(of_shared) else []
    for module in found:  # grows as it is read
        for value in list(vars(module).values()):
            home = getattr(value, "__module__", None)
            other = sys.modules.get(home) if isinstance(home, str) else value
            if isinstance(other, ModuleType) and other not in found and is_users(other):
                found.append(other)
    return found


def is_users(module: ModuleType) -> bool:
    file = getattr(module, "__file__", None) or ""
    if not file.endswith(".py") or module.__name__.partition(".")[0] in ("kvreplay", "__main__"):
        return False
    installed = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return not any(Path(file).is_relative_to(folder) for folder in installed)
