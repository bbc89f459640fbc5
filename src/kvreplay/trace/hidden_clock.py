"""A clock on which converted traces keep their order and distance, and that shows no date.

Any rule that everyone can apply to a date can be undone by trying dates. So each user's clock is
off from the true one by a secret of their own, of up to 73 years.
"""

import os
from contextlib import suppress

from kvreplay.files.keys import keep_unless_kept, key_path
from kvreplay.trace.model import Start

_KEY_BYTES = 32


def hidden(start: Start) -> Start:
    """A dated start on the hidden clock, whose name is the same for all of a user's traces."""
    from hashlib import sha256  # it loads OpenSSL, which no other command needs

    key = _key()
    offset_ns = int.from_bytes(sha256(b"offset" + key).digest()) % 2**61
    return Start(sha256(b"name" + key).hexdigest()[:16], start.ns - offset_ns)


def _key() -> bytes:
    """The user's key. If it cannot be saved, each output gets a clock of its own."""
    path, key = key_path("clock-key"), os.urandom(_KEY_BYTES)
    with suppress(OSError):
        keep_unless_kept(path, key)
        if len(kept := path.read_bytes()) == _KEY_BYTES:
            return kept
    return key
