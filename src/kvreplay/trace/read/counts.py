"""The whole prompt and output of each row, from the parts that a log counts them in."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from kvreplay.arrays import MISSING
from kvreplay.trace.read.columns import Field, counts_of
from kvreplay.trace.read.formats.records import plain_key
from kvreplay.trace.read.formats.usage import EITHER_WAY, WHOLE_INPUT, Counts, whole_counts
from kvreplay.trace.read.rows import FileRows, Rows
from kvreplay.words.notices import notice

_PARTS = {*Counts._fields[3:-1], "prefix_length"}
_CACHES = ("cache_read_tokens", "cache_write_tokens")
_WHOLE = tuple(map(plain_key, (*WHOLE_INPUT, "input_length")))
# Some servers count a stop token or a template's in the total alone.
_SLACK_TOKENS, _SLACK_SHARE = 2, 0.01


def read_counts(
    fields: Mapping[str, Field], size: int, renamed: Collection[str], is_flat: bool
) -> Rows:
    """`input` and `output`, and what `settle_counts` needs. Faults go to the fields."""
    prompt = counts_of(fields, "input_length", size)
    output = counts_of(fields, "output_length", size)
    if _PARTS.isdisjoint(fields) or "input_length" not in fields:
        return {"input": prompt, "output": output}
    parts = {name: counts_of(fields, name, size) for name in (*_PARTS, "cache_inside")}
    if "cached_tokens" in fields:  # an observation, so a bad value is no fault of the row
        parts["cached_tokens"] = replace(fields["cached_tokens"], faults={}).counts()
    rows: Rows = {"cache_read": parts["cache_read_tokens"]}
    if "cache_write_tokens" in fields and set(_CACHES).isdisjoint(renamed):
        rows["writes"] = parts["cache_write_tokens"] > 0
    parts = {name: np.maximum(values, 0) for name, values in parts.items()}
    prefix, total = parts.pop("prefix_length"), parts["total_tokens"]
    if "prefix_length" in fields:
        rows["prefix"] = prefix
    caches = [fields[name] for name in _CACHES if name in fields]
    input_name = plain_key(fields["input_length"].name)
    if is_flat and set(_CACHES).isdisjoint(renamed):
        is_whole = "cached_tokens" in renamed or input_name.endswith(_WHOLE)
        is_open = not is_whole and any(plain_key(each.name).endswith(EITHER_WAY) for each in caches)
        parts["cache_inside"] += is_whole or is_open
        if is_open:
            rows["cache_is_open"] = total == 0
    has_prompt, own = prompt != MISSING, np.maximum(prompt, 0) + prefix
    is_plain = parts["cache_read_tokens"] + parts["cache_write_tokens"] == 0
    # Beside our own names, a total may be something else, such as a limit.
    is_plain &= not is_flat or input_name != "inputlength"
    implied = has_prompt & (output == MISSING) & is_plain & (total >= own) & (total > 0)
    output = np.where(implied, total - own, output)
    parts["total_tokens"] = total * (has_prompt & (output != MISSING))
    whole = whole_counts(Counts(own, np.maximum(output, 0), **parts))
    is_off = np.abs(whole.unexplained) > np.maximum(_SLACK_TOKENS, _SLACK_SHARE * total)
    for row in np.flatnonzero(is_off).tolist():
        fields["input_length"].faults.setdefault(
            row,
            f"{fields['total_tokens'].name} is {total[row]:,}, but the prompt has "
            f"{whole.prompt[row]:,} and the output {whole.output[row]:,}. Name the rest, as in "
            "--column thought_tokens=NAME or --column cache_read_tokens=NAME; "
            "--column total_tokens=none passes over the total",
        )
    rows["input"] = np.where(has_prompt, whole.prompt, MISSING)
    rows["output"] = np.where(output == MISSING, MISSING, whole.output)
    rows["counted_by"] = fields["model"].labels() if "model" in fields else np.zeros(size, np.int64)
    return rows | {name: getattr(whole, name) for name in whole._fields[3:]}


def settle_counts(source: FileRows) -> None:
    """Where one row proves that a model's counts leave something out, they do so in every row."""
    rows = source.rows
    if (model := rows.pop("counted_by", None)) is None:
        return
    if rows.pop("writes", np.zeros(0)).sum() > 1 and rows["cached"].max() == MISSING:
        raise source.file.error(
            "it counts what was written to a cache, and not what was read from it. Give --column "
            "cache_read_tokens=NAME or, if nothing was read, --column cache_read_tokens=none"
        )
    for part, key in (
        ("cache", "logged" if "logged" in rows else "input"),
        ("reasoning", "output"),
    ):
        left, is_beside = rows.pop(f"{part}_left"), rows.pop(f"{part}_is_beside")
        adds = np.isin(model, model[is_beside]) & (left > 0) & (rows[key] != MISSING)
        if part == "cache" and (rows.pop("cache_is_open", np.False_) & (left > 0) & ~adds).any():
            raise source.file.error(
                "nothing shows whether its input count has the cached tokens in it. Name their "
                "column with --column cached_tokens=NAME if so, or else with --column "
                "cache_read_tokens=NAME"
            )
        if adds.any():
            rows[key] = rows[key] + np.where(adds, left, 0)
            side = "output" if key == "output" else "input"
            why = f"in some rows they are more than the {side} count"
            source.file.log.note(notice("counted_apart", part=part, side=side), why)
