"""OpenAI-style request logs and batch files. `max_tokens` is a cap, so it is not read."""

from kvreplay.trace.read.formats.format import Format


def _in_request(*names: str) -> tuple[str, ...]:
    places = ("", "body.", "request.", "request.body.")
    return tuple(place + name for name in names for place in places)


def _in_response(*names: str) -> tuple[str, ...]:
    places = ("", "response.", "response.body.", "body.")
    return tuple(place + name for name in names for place in places)


OPENAI = Format(
    "openai",
    marks=tuple((name,) for name in _in_request("messages", "prompt")),
    unless=("hash_ids",),
    names={
        "messages": _in_request("messages"),
        "tools": _in_request("tools", "functions"),
        "system": _in_request("system"),
        "text": _in_request("prompt"),
        "model": _in_request("model"),
        "timestamp": ("timestamp", "created_at", *_in_response("created")),
        "input_length": _in_response("usage.prompt_tokens"),
        "output_length": _in_response("usage.completion_tokens", "usage.output_tokens"),
        "cached_tokens": _in_response("usage.prompt_tokens_details.cached_tokens"),
        "output_text": _in_response("choices"),
    },
)
