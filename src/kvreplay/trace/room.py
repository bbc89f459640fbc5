"""Whether so many requests fit in this machine's memory."""

from kvreplay.config.memory import memory_bytes
from kvreplay.errors import DataError
from kvreplay.words.formatting import format_bytes

# Bytes a request at the peak, as measured on the benchmarks' traces. Most others take more.
TO_READ, TO_COPY, TO_SIMULATE, TO_KEEP_A_LAYOUT = 75, 350, 95, 35


def require_room(requests: float, bytes_each: int, what: str, remedy: str) -> None:
    if requests * bytes_each > memory_bytes():
        raise DataError(
            f"{what} about {round(requests):,} requests, which take at least "
            f"{format_bytes(requests * bytes_each)} of memory; there are "
            f"{format_bytes(memory_bytes())}. {remedy}"
        )
