"""Models and GPUs by name or by file."""

import os
import re
from pathlib import Path

from kvreplay.cost.gpu import GPU_FILE_VERSION, Gpu
from kvreplay.cost.stored import DATA, convert_fields, read_fields
from kvreplay.errors import unknown_name


def gpu_names() -> list[str]:
    return sorted(path.stem for path in (DATA / "gpus").glob("*.toml"))


def load_gpu(name_or_path: str | os.PathLike[str]) -> Gpu:
    """A GPU of the catalogue, or the one in a GPU file."""
    given = os.fspath(name_or_path)
    path = _listed("gpus", given) or Path(given).expanduser()
    if not _is_file_name(given) and not os.path.exists(path):
        raise unknown_name("GPU", given, gpu_names())
    return convert_fields(read_fields(path, "GPU"), Gpu, GPU_FILE_VERSION, path, "GPU")


def _listed(folder: str, name: str) -> Path | None:
    """The catalogue's file for a name, whatever its case, spaces, dashes and underscores."""
    wanted = _squeezed(name)
    return next((p for p in (DATA / folder).glob("*.toml") if _squeezed(p.stem) == wanted), None)


def _squeezed(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())


def _is_file_name(given: str) -> bool:
    return given.lower().endswith((".toml", ".json")) or given.startswith(("/", ".", "~"))
