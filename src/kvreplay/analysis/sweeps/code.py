"""Digests of the code that a point runs, so that a point saved by other code is not reused."""

from functools import cache
from pathlib import Path
from types import ModuleType

import xxhash

from kvreplay.analysis.executors.pickling import plugin_modules
from kvreplay.analysis.settings import Settings
from kvreplay.errors import PluginError
from kvreplay.plugins import Plugin

_PACKAGE = Path(__file__).parents[2]
_ONLY_SHOW_FIGURES = ("cli", "report")

# By name: a module's spec, which is new at each import or reload, and its file's digest then.
_imported: dict[str, tuple[object, str]] = {}


def code_digests(settings: Settings) -> tuple[str, ...]:
    """Take these as the plug-ins load: an edit made later is not in the code that runs."""
    parts = (settings.router, settings.queue, settings.cost, settings.caches[0].policy)
    modules = [m for part in parts if isinstance(part, Plugin) for m in plugin_modules(part)]
    return _own_digest(), *map(_module_digest, modules)


def _module_digest(module: ModuleType) -> str:
    digest = _file_digest(Path(getattr(module, "__file__", None) or ""))
    spec, earlier = _imported.get(module.__name__, (None, digest))
    if spec is module.__spec__ and earlier != digest:
        raise PluginError(
            f"{module.__file__} has changed since it was imported, so its old code would run; "
            "reload it, or restart Python"
        )
    _imported[module.__name__] = module.__spec__, digest
    return digest


@cache
def _own_digest() -> str:
    """Between releases, one version number covers many builds."""
    digests = [
        _file_digest(path)
        for path in sorted(_PACKAGE.rglob("*"))
        if path.suffix in (".py", ".toml", ".json")
        and path.relative_to(_PACKAGE).parts[0] not in _ONLY_SHOW_FIGURES
    ]
    return xxhash.xxh3_128_hexdigest("".join(digests).encode())


def _file_digest(path: Path) -> str:
    return xxhash.xxh3_128_hexdigest(path.read_bytes()) if path.is_file() else ""
