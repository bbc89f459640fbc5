"""The secret that keys a recording's hashes."""

import secrets
from pathlib import Path

from kvreplay.errors import DataError, UsageError
from kvreplay.files.keys import keep_unless_kept, key_path
from kvreplay.words.formatting import counted

_MIN_KEY_BYTES = 16


def secret_of(key_file: str | None, out: str) -> bytes:
    """The key in `key_file`, or else the user's own key, which is made when first needed."""
    path = Path(key_file) if key_file else _own_key(out)
    try:
        secret = path.read_bytes().strip()
    except OSError as error:
        raise DataError(f"--key-file {path}: cannot read it ({error.strerror})") from None
    if len(secret) < _MIN_KEY_BYTES:
        raise UsageError(
            f"--key-file {path}: it holds {counted(len(secret), 'byte')}; expected at least "
            f"{_MIN_KEY_BYTES}, as from `openssl rand -hex 32`"
        )
    return secret


def _own_key(out: str) -> Path:
    path = key_path("record-key")
    if Path(out).resolve().parent == path.parent.resolve():
        raise UsageError(f"--out: {path.parent} holds the key, which must not lie beside a trace")
    try:
        keep_unless_kept(path, secrets.token_hex(32).encode())
    except OSError as error:
        raise DataError(
            f"cannot keep a key in {path.parent} ({error.strerror}); give --key-file"
        ) from None
    return path
