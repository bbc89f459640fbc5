"""SGLang's metrics export (`--export-metrics-to-file`) and its JSON request log."""

from collections.abc import Iterator
from typing import Any
from zlib import crc32

from kvreplay.trace.limits import MAX_TOKENS
from kvreplay.trace.read.formats.format import Format
from kvreplay.trace.read.formats.records import (
    Record,
    embedded_json,
    first_given,
    given,
    member,
    nested,
)
from kvreplay.trace.read.formats.unpacking import OWN_NAMES, Unpacking, elapsed_ns
from kvreplay.words.notices import notice

_CUT = "..."  # replaces the middle of a long prompt at --log-requests-level 2
_KEPT = 1024  # items or characters on each side of it


def _requests(record: Record, file: Unpacking) -> Iterator[Record]:
    if (event := member(record, "event")) is None:
        request, facts = embedded_json(member(record, "request_parameters")), record
    elif event == "request.finished":
        request, facts = member(record, "obj"), nested(record, "out.meta_info")
    else:
        return
    if str(nested(facts, "id")).startswith("HEALTH_CHECK"):
        file.left_out["of health checks"] += 1
        return
    length, output = nested(facts, "prompt_tokens"), nested(facts, "completion_tokens")
    salts = [nested(request, name) for name in ("cache_salt", "extra_key")]
    row = given(
        timestamp=first_given(nested(facts, "request_received_ts"), _sent(record, facts)),
        input_length=length,
        output_length=output,
        session_id=nested(request, "session_id", "session_params.id"),
        request_id=nested(facts, "id"),
        lora=nested(request, "lora_path", "lora_id"),
        cache_salt=salts if any(salts) else None,
        ttft_s=nested(facts, "first_token_latency"),
        e2e_s=nested(facts, "e2e_latency"),
        cached_tokens=nested(facts, "cached_tokens"),
        replica=nested(facts, "dp_rank"),
    )
    row |= _prompt(request, length, bool(member(record, "multimodal")), file)
    reply_ids = nested(record, "out.output_ids")
    # A stream may log only its last piece.
    if isinstance(reply_ids, list) and len(reply_ids) == output and "token_ids" in row:
        row["output_token_ids"] = reply_ids
    yield row | given(output_text=nested(record, "out.text") if "text" in row else None)


def _sent(record: Record, facts: Any) -> float | None:
    """Without --enable-metrics, the log has only the time at which the request finished."""
    end_ns, e2e_s = elapsed_ns(0, nested(record, "timestamp")), nested(facts, "e2e_latency")
    return end_ns / 1e9 - e2e_s if end_ns and isinstance(e2e_s, int | float) else None


def _prompt(request: Any, length: Any, has_media: bool, file: Unpacking) -> Record:
    ids, text = nested(request, "input_ids"), nested(request, "text")
    if not isinstance(length, int) or not 0 < length <= MAX_TOKENS:
        return given(token_ids=ids, text=text)
    known: list[Any] = []
    if isinstance(ids, list):
        if ids[_KEPT : _KEPT + 1] == [_CUT]:
            known = [] if has_media else ids[:_KEPT]
        elif len(ids) == length and not has_media:
            return {"token_ids": ids}
    elif text is None:
        return {}
    elif not has_media and str(text)[_KEPT:-_KEPT] != _CUT:
        return {"text": str(text)}
    file.warn(notice("prompts_not_whole"))
    own_token = crc32(file.record_name.encode())
    return {"token_ids": known + [own_token] * (length - len(known))}


SGLANG = Format(
    "sglang",
    marks=(("request_parameters",), ("event", "rid", "obj")),
    unless=("input_length",),
    names=OWN_NAMES,
    time_unit="s",
    global_ids=True,
    unpack=_requests,
)
