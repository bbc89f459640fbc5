"""The block size: taken from the user or the files, or inferred, and checked against every row.

n tokens come with ceil(n / B) or floor(n / B) ids, so each row allows an interval of sizes.
"""

from collections.abc import Sequence

import numpy as np

from kvreplay.arrays import Bools, pieces, widened
from kvreplay.trace.limits import MAX_BLOCK_SIZE
from kvreplay.trace.read.log import Log
from kvreplay.trace.read.rows import FileRows, select, sizes_that_fit
from kvreplay.words.formatting import counted
from kvreplay.words.notices import notice

_SAMPLE = 1000
_POWERS = [2**exponent for exponent in range(MAX_BLOCK_SIZE.bit_length())]


def settle_block_size(files: Sequence[FileRows], given: int | None, log: Log) -> int | None:
    """The trace's block size, or None if no file has ids. Rejects rows that do not fit it."""
    with_ids = [source for source in files if source.rows["id_count"].any()]
    if not with_ids:
        return None
    size, origin = _stated(with_ids, given)
    if size is None:
        size, origin = _inferred(with_ids, log)
        log.note(notice("block_size", size=size), origin)
    else:
        log.explain(f"block size {size}", origin)
    for source in files:
        _check(source, size, origin, with_ids[0])
    return size


def _stated(files: Sequence[FileRows], given: int | None) -> tuple[int | None, str]:
    size, origin, witness = given, "from --block-size", "--block-size says"
    for source in files:
        own = source.block_size
        if own is not None and size is None:
            size, witness = own, f"{source.file.name} has"
            origin = (
                "ours, as we hash the prompts" if source.hashes_content else "stated in the trace"
            )
        elif own not in (None, size):
            raise source.file.error(
                f"its block size is {own}, but {witness} {size}; "
                "`kvreplay convert --regroup` makes larger blocks"
            )
    return size, origin


def _misfits(source: FileRows, size: int) -> Bools:
    ids, tokens = source.rows["id_count"], source.rows["input"]
    return np.concatenate(
        [np.abs(widened(ids[rows]) * size - tokens[rows]) >= size for rows in pieces(len(ids))]
    )


def _inferred(files: Sequence[FileRows], log: Log) -> tuple[int, str]:
    low, high = 1, MAX_BLOCK_SIZE
    for source in files:
        tokens, ids = source.rows["input"], source.rows["id_count"]
        least, greatest = sizes_that_fit(tokens[:_SAMPLE], ids[:_SAMPLE])
        low, high = max(low, int(least.max())), min(high, int(greatest.min()))
    # The first rows leave few candidates, and trying one is quicker than dividing every row.
    fitting = [
        size
        for size in _POWERS
        if low <= size <= high and not any(_misfits(source, size).any() for source in files)
    ]
    usual = files[0].format.usual_block_size if files[0].format else None
    if len(fitting) == 1:
        return fitting[0], "the one power of two that fits"
    if usual is not None and usual in fitting:
        log.warn(notice("block_size_ambiguous", sizes=_listed(fitting), usual=usual))
        return usual, "the format's usual size, and one of several that fit"
    if fitting:
        raise files[0].file.error(
            f"block sizes {_listed(fitting)} all fit; choose with --block-size"
        )
    tokens = np.concatenate([source.rows["input"] for source in files])
    ids = np.concatenate([source.rows["id_count"] for source in files])
    least, greatest = sizes_that_fit(tokens, ids)
    low, high = int(least.max()), int(greatest.min())
    if low <= high:
        sizes = f"only {low}" if low == high else f"any from {low} to {high}"
        cause = (
            f"no power of two fits as the block size, but {sizes} does; give it with --block-size"
        )
        raise files[0].file.error(cause)

    # Some rows are wrong. Blame those that the best size does not fit; on a tie, the later ones.
    def merit(size: int) -> tuple[int, bool, bool]:
        fits = (least <= size) & (size <= greatest) & (ids > 0)
        return int(fits.sum()), bool(fits[0]), size == usual

    return max(_POWERS, key=merit), "the power of two that fits most rows"


def _check(source: FileRows, size: int, origin: str, one_with_ids: FileRows) -> None:
    tokens, ids = source.rows["input"], source.rows["id_count"]
    misfit = _misfits(source, size)
    if not misfit.any():
        return
    row = int(misfit.argmax())
    place, count = int(source.rows["place"][row]), int(misfit.sum())
    if not ids.any():
        cause = f"it has no block ids, but {one_with_ids.file.name} has; run them apart"
        raise source.file.error(cause)
    expected = " or ".join(map(str, sorted({tokens[row] // size, -(-tokens[row] // size)})))
    cause = (
        f"{counted(tokens[row], 'token')} with {counted(ids[row], 'id')}; expected {expected} "
        f"at block size {size} ({origin})"
    )
    least, greatest = sizes_that_fit(tokens, ids)
    low, high = int(least.max()), int(greatest.min())
    if low <= high:
        fitting = [other for other in _POWERS if low <= other <= high] or sorted({low, high})
        cause += f". All of this file fits --block-size {_listed(fitting)}"
    if 2 * count > len(ids):
        raise source.file.error(f"{cause}. Rows that do not fit: {count:,} of {len(ids):,}", place)
    source.file.reject(place, cause, count)
    select(source.rows, ~misfit)


def _listed(sizes: list[int]) -> str:
    if len(sizes) > 6:
        return f"{sizes[0]}, {sizes[1]}, {sizes[2]}, ... {sizes[-1]}"
    return ", ".join(map(str, sizes))
