"""What runs in a worker, local or on Dask."""

import gc
import os
import pickle
import struct
import sys
import threading
import traceback
from contextlib import suppress
from functools import lru_cache
from queue import SimpleQueue
from typing import IO, Any

from kvreplay.errors import KvreplayError

_LENGTH = struct.Struct("<Q")


def perform(shared: bytes, call: bytes) -> bytes:
    """Run the pickled (work, task), and pickle (value, error)."""
    try:
        work, task = pickle.loads(call)
        return pickle.dumps((work(_unpickled(shared), task), None))
    except Exception as error:
        return pickle.dumps((None, _portable(error)))


def _portable(error: Exception) -> Exception:
    """Not every exception pickles, and no traceback does."""
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(repr(error))
    if not isinstance(error, KvreplayError):
        copy.add_note("In the worker: " + "".join(traceback.format_exception(error)))
    return copy


@lru_cache(maxsize=1)
def _unpickled(shared: bytes) -> Any:
    return pickle.loads(shared)


def send(stream: IO[bytes], *messages: bytes) -> None:
    for message in messages:
        stream.write(_LENGTH.pack(len(message)))
        stream.write(message)
    stream.flush()


def receive(stream: IO[bytes]) -> bytes:
    def exactly(count: int) -> bytes:
        if len(data := stream.read(count)) < count:
            raise EOFError
        return data

    return exactly(_LENGTH.unpack(exactly(_LENGTH.size))[0])


def serve() -> None:
    """A local worker: reads calls on standard input, and answers on standard output."""
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    gc.set_threshold(50_000)  # most collections would walk the modules and a trace, for nothing
    os.dup2(2, 1)  # a plug-in may print
    calls: SimpleQueue[tuple[bytes, bytes]] = SimpleQueue()

    def listen() -> None:
        # The pipe closes however the parent ends, SIGKILL included, even while a call is running.
        with suppress(EOFError, OSError):
            while True:
                calls.put((receive(requests), receive(requests)))
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    shared = b""
    try:
        with suppress(BrokenPipeError):
            while True:
                fresh, call = calls.get()
                shared = fresh or shared
                answer = perform(shared, call)
                sys.stdout.flush()
                send(answers, answer)
    finally:
        os._exit(1)  # an orderly exit would wait for the stream that `listen` holds
