"""Requests that are not served, and each engine's error body."""

from http import HTTPStatus
from typing import Any

STOPPING = "The server is stopping."
_TYPES = {400: "BadRequestError", 404: "NotFoundError"}


class Refusal(Exception):
    def __init__(self, message: str, status: int = 400, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param

    def body(self, engine: str) -> dict[str, Any]:
        kind = _TYPES.get(self.status) or HTTPStatus(self.status).phrase
        fields = {"message": str(self), "type": kind, "param": self.param, "code": self.status}
        return {"object": "error", **fields} if engine == "sglang" else {"error": fields}


def too_long(engine: str, prompt: int, output: int, context: int) -> Refusal:
    """Clients and gateways look for these phrases."""
    if prompt + output <= context:
        opening = "The request does not fit a replica's KV cache or its step"
    elif engine == "sglang":
        opening = f"The request exceeds the model's maximum context length of {context} tokens"
    else:
        opening = f"This model's maximum context length is {context} tokens"
    return Refusal(
        f"{opening}. It has {prompt} input tokens and asks for {output} output tokens.",
        param="input_tokens",
    )
