"""Secrets that are kept among the user's settings, where only that user can read them."""

import os
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile


def key_path(name: str) -> Path:
    from typer import get_app_dir

    return Path(get_app_dir("kvreplay"), name)


def keep_unless_kept(path: Path, key: bytes) -> None:
    """Save the key unless one is there. If processes race, the first to link its key wins."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with NamedTemporaryFile(dir=path.parent, buffering=0) as file, suppress(FileExistsError):
            file.write(key)
            os.link(file.name, path)
