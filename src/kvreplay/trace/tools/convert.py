"""What `convert` does to a trace: a part of it, and larger blocks."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from kvreplay.arrays import Lists, counting_runs, widened
from kvreplay.errors import DataError, UsageError
from kvreplay.trace.limits import MAX_TIME_NS
from kvreplay.trace.model import Trace
from kvreplay.trace.read.sources import STDIN, list_files
from kvreplay.trace.tools.options import ConvertOptions
from kvreplay.trace.tools.subset import sample_groups, take
from kvreplay.trace.tools.write import STDOUT
from kvreplay.trace.tree.blocks import block_numbers, with_prompts
from kvreplay.trace.tree.sharing import common_depths, families
from kvreplay.words.formatting import format_seconds


def is_parquet(out: str) -> bool:
    return out.lower().endswith((".parquet", ".pq"))


def check_out(paths: Sequence[str], out: str) -> None:
    is_jsonl = re.search(r"\.(jsonl|ndjson)(\.gz|\.zst)?$", out, re.IGNORECASE)
    if not (is_parquet(out) or is_jsonl or out == STDOUT):
        raise UsageError(
            f"--out: expected a .parquet, .jsonl, .jsonl.gz or .jsonl.zst file, got {out!r}"
        )
    for path in list_files(paths)[0]:
        with suppress(OSError, ValueError):
            if os.path.samestat(os.stat(0 if path == STDIN else path), os.stat(out)):
                raise UsageError(f"--out {out} is also an input, and would be lost; choose another")


def chosen(trace: Trace, options: ConvertOptions, seed: int) -> Trace:
    start_ns, end_ns = (round(min(seconds * 1e9, MAX_TIME_NS)) for seconds in options.window_s)
    keep = (start_ns <= trace.arrival_ns) & (trace.arrival_ns < end_ns)
    if not keep.any():
        span = format_seconds(trace.duration_s)
        raise DataError(f"no request arrives between --start and --end; the trace lasts {span}")
    if options.sample is not None:
        family = families(trace, common_depths(trace))
        keep &= sample_groups(family, options.sample, np.random.default_rng(seed))
        if not keep.any():
            count = int(family.max()) + 1
            raise DataError(
                f"--sample {options.sample:g} of {count:,} conversations leaves nothing"
            )
    return trace if keep.all() else take(trace, np.flatnonzero(keep))


def regroup(trace: Trace, block_size: int) -> Trace:
    """Larger blocks. Each takes the id of the last small block in it, which stands for the rest."""
    small = trace.block_size
    if small is None:
        raise DataError("--regroup: the trace has no block ids")
    if block_size % small:
        raise UsageError(
            f"--regroup: expected a multiple of the trace's block size, {small}, got {block_size}"
        )
    per_block = block_size // small

    def prompts() -> Iterator[Lists]:
        for rows, ids in block_numbers(trace):
            tokens = trace.input_tokens[rows]
            # A partial block gets an id only if the small ids covered all of its tokens.
            is_covered = widened(ids.counts) * small >= tokens
            counts = np.where(is_covered, -(-tokens // block_size), tokens // block_size)
            ends = per_block * counting_runs(np.ones_like(counts), counts)
            last = np.minimum(ends, np.repeat(ids.counts, counts)) - 1
            first = np.repeat(np.cumsum(ids.counts) - ids.counts, counts)
            yield Lists(ids.items[first + last], counts)

    return replace(with_prompts(trace, prompts()), block_size=block_size)
