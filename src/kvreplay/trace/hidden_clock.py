"""A clock on which converted traces keep their order and distance, and that shows no date.

Any rule that everyone can apply to a date can be undone by trying dates. So each user's clock is
off from the true one by a secret of their own, of up to 73 years.
"""

import os
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

from kvreplay.trace.model import Start

_KEY_BYTES = 32


def hidden(start: Start) -> Start:
    """From a date. Its clock's name is the same for all that this user converts."""
    from hashlib import sha256  # it loads OpenSSL, which no other command needs

    key = _key()
    offset_ns = int.from_bytes(sha256(b"offset" + key).digest()) % 2**61
    return Start(sha256(b"name" + key).hexdigest()[:16], start.ns - offset_ns)


def _key() -> bytes:
    """Where it cannot be kept, each output has a clock of its own, and reading several asks."""
    from typer import get_app_dir

    path, key = Path(get_app_dir("kvreplay"), "clock-key"), os.urandom(_KEY_BYTES)
    with suppress(OSError):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            # Of several conversions at once, the first to link its key wins.
            with (
                NamedTemporaryFile(dir=path.parent, buffering=0) as file,
                suppress(FileExistsError),
            ):
                file.write(key)
                os.link(file.name, path)
        if len(kept := path.read_bytes()) == _KEY_BYTES:
            return kept
    return key
