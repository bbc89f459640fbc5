"""Requests that a log wrote more than once: a reply in parts, or a copied history."""

import numpy as np

from kvreplay.arrays import MISSING, first_with
from kvreplay.trace.read.log import Log
from kvreplay.trace.read.rows import Rows, select
from kvreplay.words.formatting import counted


def merge_repeats(rows: Rows, log: Log) -> None:
    """In place: keep each request's earliest row, with its longest output and its last end."""
    if (key := rows.pop("request_key", None)) is None:
        return
    time = rows["time"]
    order = np.argsort(time, kind="stable")
    kept = np.empty_like(order)
    kept[order] = order[first_with(key[order])]
    is_kept = kept == np.arange(len(kept))
    if is_kept.all():
        return
    output = rows["output"].copy()
    np.maximum.at(output, kept, rows["output"])
    rows["output"] = output
    if "e2e" in rows:
        # A copy in another session may have been given a new time.
        is_part = (rows["e2e"] != MISSING) & (rows["e2e"][kept] != MISSING)
        is_part &= rows["session"] == rows["session"][kept]
        e2e = rows["e2e"].copy()
        np.maximum.at(e2e, kept[is_part], (time - time[kept] + rows["e2e"])[is_part])
        rows["e2e"] = e2e
    select(rows, is_kept)
    merged = counted(int((~is_kept).sum()), "row")
    log.explain(f"{merged} merged into others", "they are parts or copies of the same request")
