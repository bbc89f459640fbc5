"""Prompts to keyed block ids, each of which stands for its whole prefix.

Token ids are cut into blocks as they are. Of a text we know only how many tokens the server counted
in all. So it is cut into chunks, and the first prompt to hold a chunk decides at which token that
chunk ends, as in `rescale_to_logged`, which needs a whole trace. A block is named after the chunk
in which it ends. Later prompts with the same start get the same ends, and so the same ids.

Those ends are one process's. So some of the chunks' hashes, which depend on the key and the text
alone, are written too, as marks. By them, trace/read/recorded.py joins what several processes saw.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable
from itertools import accumulate, takewhile
from typing import NamedTuple

import numpy as np

from kvreplay.record.prompts import SentPrompt
from kvreplay.trace.read.content import Encoder, Tokens, block_ids
from kvreplay.trace.read.pictures import MEDIA_MARK

_CHUNK_TOKENS = 32
_CHUNKS_A_MARK = 4  # within a message; a message's end always has a mark
_REMEMBERED_CHUNKS = 2**21
_ID_LIMIT = 10**18  # the trace scanner's fast path reads 18 digits


class TextChunk(NamedTuple):
    prefix: int  # the hash of everything up to its end
    estimated_tokens: int
    is_opaque: bool  # a picture or a stored history, whose size its text does not show
    is_mark: bool = False


class HashedText(NamedTuple):
    block_ids: list[int]
    marks: list[int]
    mark_ends: list[int]  # tokens
    pictures: list[range]


class BlockHasher:
    """Not safe to share between threads."""

    def __init__(self, secret: bytes, block_size: int) -> None:
        self.block_size = block_size
        self._keyed = hashlib.blake2b(key=hashlib.blake2b(secret).digest(), digest_size=8)
        self._encoder = Encoder(None)
        # By prefix, least recently used first: the chunk before it, and the token at its end.
        self._ends: OrderedDict[int, tuple[int, int]] = OrderedDict()
        self._histories: OrderedDict[int, int] = OrderedDict()  # the last chunk of each

    def hash(self, *parts: object) -> int:
        keyed = self._keyed.copy()
        keyed.update(repr(parts).encode(errors="surrogatepass"))
        return int.from_bytes(keyed.digest()) % _ID_LIMIT

    @property
    def fingerprint(self) -> str:
        return f"{self.hash('key') % 16**8:08x}"

    def estimated_length(self, prompt: SentPrompt) -> int:
        """Text seen before has the tokens that it had then, so a next turn is never shorter."""
        chunks = self._chunks(self.hash("text", prompt.scope), prompt)
        ends = self._known_ends(chunks)
        return max(ends, default=0) + sum(chunk.estimated_tokens for chunk in chunks[len(ends) :])

    def token_ids(self, scope: str, tokens: Tokens) -> list[int]:
        return self._chained(self.hash("tokens", scope), block_ids(tokens, self.block_size))

    def reply_ids(
        self, prompt_ids: list[int], scope: str, prompt: Tokens, reply: Tokens
    ) -> list[int]:
        """The ids of the full blocks that the reply adds. Its last token has no KV."""
        size, full = self.block_size, len(prompt) // self.block_size
        rest = np.concatenate([prompt[full * size :], reply[:-1]])
        start = prompt_ids[full - 1] if full else self.hash("tokens", scope)
        return self._chained(start, block_ids(rest[: len(rest) // size * size], size))

    def mark_after(self, mark: int, piece: str) -> int:
        """The last mark of a prompt that continues from `mark` with this message."""
        return self._chained(mark, block_ids(self._encoder.pieces([piece]), _CHUNK_TOKENS))[-1]

    def text(
        self, prompt: SentPrompt, length: int, stored_as: str | None, is_counted: bool
    ) -> HashedText:
        """Hash a text as `length` tokens. Remembers it if counted, and as history `stored_as`."""
        root = self.hash("text", prompt.scope)
        chunks = self._chunks(root, prompt)
        ends = self._token_ends(chunks, length)
        prefixes = [chunk.prefix for chunk in chunks]
        if is_counted:
            self._remember(root, prefixes, ends)
        if stored_as:
            self._histories[self.hash(prompt.scope, prompt.opening, stored_as)] = prefixes[-1]
        self._forget()
        size = self.block_size
        block_ends = [*range(size, length, size), length]
        places = np.searchsorted(ends, block_ends).tolist()
        marked = [at for at, chunk in enumerate(chunks) if chunk.is_mark]
        return HashedText(
            [self.hash(prefixes[at], end) for at, end in zip(places, block_ends, strict=True)],
            [prefixes[at] for at in marked],
            [ends[at] for at in marked],
            [
                range(ends[at - 1] if at else 0, ends[at])
                for at in marked
                if chunks[at].is_opaque and prompt.has_media
            ],
        )

    def _chained(self, start: int, hashes: Iterable[int]) -> list[int]:
        return list(accumulate(hashes, self.hash, initial=start))[1:]

    def _chunks(self, root: int, prompt: SentPrompt) -> list[TextChunk]:
        chunks: list[TextChunk] = []

        def add(tokens: Tokens, is_opaque: bool = False) -> None:
            start = chunks[-1].prefix if chunks else root
            for place, prefix in enumerate(self._chained(start, block_ids(tokens, _CHUNK_TOKENS))):
                left = len(tokens) - place * _CHUNK_TOKENS
                is_mark = left <= _CHUNK_TOKENS or (place + 1) % _CHUNKS_A_MARK == 0
                chunks.append(TextChunk(prefix, min(_CHUNK_TOKENS, left), is_opaque, is_mark))

        def add_text(pieces: list[str]) -> None:
            # Each message ends a chunk, so a next turn has all the chunks of the one before.
            for piece in pieces:
                for place, text in enumerate(MEDIA_MARK.split(piece)):
                    add(self._encoder.pieces([text]), is_opaque=place % 2 == 1)

        if prompt.history:
            last = self._histories.get(self.hash(prompt.scope, prompt.opening, prompt.history))
            chunks += self._chunks_up_to(root, last)
        if not chunks:
            add_text(prompt.opening)
        if prompt.history:
            add(self._encoder.pieces([prompt.history]), is_opaque=True)
        add_text(prompt.pieces)
        if prompt.tokens is not None:
            add(prompt.tokens)
        if not chunks:  # an empty text, to which the server added a start token
            add_text(["\n"])
        return chunks

    def _chunks_up_to(self, root: int, last: int | None) -> list[TextChunk]:
        """The chunks from `root` to `last`, or none if any of them is forgotten."""
        chunks = []
        while last is not None and last in self._ends:
            chunks.append(TextChunk(last, 0, False))
            last, _ = self._ends[last]
        return chunks[::-1] if last == root else []

    def _known_ends(self, chunks: list[TextChunk]) -> list[int]:
        known = takewhile(lambda chunk: chunk.prefix in self._ends, chunks)
        return [self._ends[chunk.prefix][1] for chunk in known]

    def _token_ends(self, chunks: list[TextChunk], length: int) -> list[int]:
        """Known chunks end where they did before, and the new ones share the other tokens."""
        ends = self._known_ends(chunks[:-1])
        new = chunks[len(ends) :]
        start = min(ends[-1], length - 1) if ends else 0
        weights = np.array([chunk.estimated_tokens for chunk in new], dtype=np.float64)
        is_opaque = np.array([chunk.is_opaque for chunk in new])
        unexplained = length - start - weights.sum()
        if unexplained > 0 and is_opaque.any():
            weights[is_opaque] += unexplained / is_opaque.sum()
        shares = np.cumsum(weights) / weights.sum()
        ends += (start + np.rint(shares * (length - start))).astype(np.int64).tolist()
        # An earlier prompt's guess may lie beyond the end of this one.
        return list(accumulate(reversed(ends), min))[::-1]

    def _remember(self, root: int, prefixes: list[int], ends: list[int]) -> None:
        # From the end, so that a chunk is forgotten before those that lead to it.
        parents = [root, *prefixes[:-1]]
        for parent, prefix, end in reversed(list(zip(parents, prefixes, ends, strict=True))):
            self._ends.setdefault(prefix, (parent, end))
            self._ends.move_to_end(prefix)

    def _forget(self) -> None:
        for table in (self._ends, self._histories):
            while len(table) > _REMEMBERED_CHUNKS:
                table.popitem(last=False)
