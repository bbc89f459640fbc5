"""A file's bytes in pieces of bounded size: decompressed, as UTF-8, and cut at line ends."""

import codecs
from collections.abc import Generator, Iterator
from itertools import chain
from typing import IO, Any

from kvreplay.trace.limits import MAX_RECORD_BYTES
from kvreplay.trace.read.log import FileLog

# Small enough that the objects parsed from one piece stay in the processor's cache.
PIECE_BYTES = 2**18
TOO_LONG = f"the limit of {MAX_RECORD_BYTES // 2**20} MiB for one line or JSON object is passed"

_COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x50\x2a\x4d\x18": "zstd",  # pzstd begins with a skippable frame
    b"BZh": "bzip2",
    b"\xfd7zXZ\0": "xz",
}
_MAX_LAYERS = 2
_ENCODINGS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class BrokenStream(Exception):
    """The bytes end early or cannot be decoded. Whoever counts the lines adds the place."""


def read_pieces(file: IO[bytes]) -> Iterator[bytes]:
    while piece := file.read(PIECE_BYTES):
        yield piece


def peek(pieces: Iterator[bytes], size: int = 4096) -> tuple[bytes, Iterator[bytes]]:
    """At least `size` bytes if there are that many, and the stream from its beginning."""
    head = b""
    try:
        while len(head) < size and (piece := next(pieces, None)) is not None:
            head += piece
    except BrokenStream as error:
        return head, _break_after(head, error)
    return head, chain([head], pieces)


def _break_after(head: bytes, error: BrokenStream) -> Iterator[bytes]:
    yield head
    raise error


def decompressed(pieces: Iterator[bytes]) -> tuple[list[str], Iterator[bytes]]:
    """The compressions that were found, and the content."""
    layers: list[str] = []
    while True:
        head, pieces = peek(pieces, 8)
        kind = next((kind for magic, kind in _COMPRESSIONS.items() if head.startswith(magic)), None)
        if kind is None:
            return layers, pieces
        if len(layers) == _MAX_LAYERS:
            raise BrokenStream(f"compressed more than {_MAX_LAYERS} times over")
        layers.append(kind)
        pieces = _inflate(pieces, kind)


def _inflate(pieces: Iterator[bytes], kind: str) -> Iterator[bytes]:
    import lzma
    import zlib

    errors: tuple[type[Exception], ...] = (OSError, EOFError, zlib.error, lzma.LZMAError)
    if kind == "zstd":
        import zstandard

        errors += (zstandard.ZstdError,)
    stream = None
    for piece in pieces:
        while piece := piece if stream else piece.lstrip(b"\0"):  # padding may follow a stream
            stream = stream or _decompressor(kind)
            try:
                rest = yield from _drain(stream, piece, kind)
            except errors as error:
                raise BrokenStream(f"the {kind} data is damaged ({error})") from None
            piece, stream = (rest, None) if stream.eof else (b"", stream)
    if stream is not None:
        raise BrokenStream(f"the {kind} data is cut off")


def _decompressor(kind: str) -> Any:
    if kind == "gzip":
        import zlib

        return zlib.decompressobj(wbits=31)
    if kind == "zstd":
        import zstandard

        return zstandard.ZstdDecompressor(max_window_size=2**31).decompressobj()
    import bz2
    import lzma

    return bz2.BZ2Decompressor() if kind == "bzip2" else lzma.LZMADecompressor()


def _drain(stream: Any, piece: bytes, kind: str) -> Generator[bytes, None, bytes]:
    """Decompress a piece, a little at a time. Returns what follows the end of the stream."""
    if kind in ("bzip2", "xz"):
        yield stream.decompress(piece, PIECE_BYTES)
        while not (stream.eof or stream.needs_input):
            yield stream.decompress(b"", PIECE_BYTES)
        return bytes(stream.unused_data)
    # These expand at most 1,000-fold and 32,000-fold, so a small input bounds the output.
    step = 2**14 if kind == "gzip" else 2**10
    for start in range(0, len(piece), step):
        yield stream.decompress(piece[start : start + step])
        if stream.eof:
            return bytes(stream.unused_data) + piece[start + step :]
    return b""


def as_utf8(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Text without its byte order mark, and with line feeds where it had only carriage returns."""
    head, pieces = peek(pieces)
    encoding = next((name for mark, name in _ENCODINGS if head.startswith(mark)), None)
    if encoding is None and len(head) >= 4 and head[:4].count(0) == 2:
        encoding = "utf-16-be" if head[0] == 0 else "utf-16-le"
    if encoding is not None:
        pieces = _transcode(pieces, encoding)
    head, pieces = peek(pieces, 2**16)
    pieces = chain([next(pieces).removeprefix(codecs.BOM_UTF8)], pieces)
    if b"\r" in head[:-1] and b"\n" not in head:
        return (piece.replace(b"\r", b"\n") for piece in pieces)
    return pieces


def _transcode(pieces: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    try:
        for text in codecs.iterdecode(pieces, encoding):
            yield text.encode()
    except UnicodeError:
        raise BrokenStream(f"the {encoding.upper()} text is damaged or cut off") from None


class Lines:
    """Text in blocks of whole lines. Whoever takes a block adds its lines to `number`."""

    def __init__(self, pieces: Iterator[bytes], file: FileLog) -> None:
        self.pieces = pieces
        self.file = file
        self.number = 1  # of the next line

    def blocks(self) -> Iterator[bytes]:
        """Each ends in a line feed."""
        held: list[bytes] = []
        held_bytes = blank_bytes = 0
        try:
            for piece in _at_least(self.pieces):
                blank_bytes = blank_bytes + len(piece) if piece.isspace() else 0
                end = piece.rfind(b"\n") + 1
                held_bytes += piece.find(b"\n") if end else len(piece)
                if max(held_bytes, blank_bytes) > MAX_RECORD_BYTES:
                    raise self.file.error(TOO_LONG, self.number)
                if not end:
                    held.append(piece)
                elif blank_bytes and not any(map(bytes.strip, held)):
                    self.number += piece.count(b"\n")
                    held, held_bytes = [piece[end:]], len(piece) - end
                else:
                    block = b"".join([*held, memoryview(piece)[:end]])
                    held, held_bytes = [piece[end:]], len(piece) - end
                    yield block
        except BrokenStream as error:
            self.file.reject(self.number, str(error))
            return
        if held_bytes:
            yield b"".join([*held, b"\n"])


def _at_least(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Pieces of about PIECE_BYTES. What was read before a stream broke is given first."""
    held = b""
    try:
        for piece in pieces:
            held += piece
            if len(held) >= PIECE_BYTES:
                for start in range(0, len(held), 2 * PIECE_BYTES):
                    yield held[start : start + 2 * PIECE_BYTES]
                held = b""
    except BrokenStream:
        yield held
        raise
    yield held
