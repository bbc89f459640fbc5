"""A model's chat template, rendered as Transformers does, in Jinja's sandbox."""

import json
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvreplay.errors import DataError
from kvreplay.live.ask import AskFields
from kvreplay.live.refusals import Refusal


class ChatTemplate:
    def __init__(self, tokenizer: str) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=datetime.now().strftime)
        try:
            config = json.loads(_beside(tokenizer, "tokenizer_config.json") or "{}")
            given = _beside(tokenizer, "chat_template.jinja") or config.get("chat_template") or []
            named = [{"name": "default", "template": given}] if isinstance(given, str) else given
            self._templates = {
                each["name"]: environment.from_string(each["template"]) for each in named
            }
            self._special = {
                name: token["content"] if isinstance(token, dict) else token
                for name, token in config.items()
                if name.endswith("_token") and isinstance(token, str | dict)
            }
        except (
            OSError,
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            TemplateError,
        ) as error:
            message = f"--tokenizer {tokenizer}: cannot read its chat template: {error}"
            raise DataError(message) from None

    def render(self, fields: AskFields) -> str:
        name = "tool_use" if fields.tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise Refusal("The --tokenizer has no chat template, so only /v1/completions works.")
        given = {
            "messages": list(map(_as_rendered, fields.messages or ())),
            "tools": fields.tools,
            "add_generation_prompt": fields.add_generation_prompt,
        }
        try:
            extra = fields.chat_template_kwargs or {}
            return self._templates[name].render(self._special | extra | given)
        except (TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise Refusal(f"The chat template refuses these messages: {error}") from None


def _beside(tokenizer: str, name: str) -> str | None:
    if (path := Path(tokenizer)).exists():
        path = (path if path.is_dir() else path.parent) / name
    else:
        from huggingface_hub import errors, hf_hub_download

        with suppress(errors.EntryNotFoundError):
            return Path(hf_hub_download(tokenizer, name)).read_text("utf-8-sig")
        return None
    return path.read_text("utf-8-sig") if path.exists() else None


def _as_rendered(message: dict[str, Any]) -> dict[str, Any]:
    """The engines join the parts of a text, and parse the arguments of calls."""
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "\n".join(part if isinstance(part, str) else part["text"] for part in content)
    shown = message | {"content": content}
    if calls := message.get("tool_calls"):
        shown["tool_calls"] = [call | {"function": _parsed(call["function"])} for call in calls]
    return shown


def _parsed(function: dict[str, Any]) -> dict[str, Any]:
    given = function.get("arguments") or {}
    return function | {"arguments": json.loads(given) if isinstance(given, str) else given}


def _to_json(value: Any, ensure_ascii: bool = False, **settings: Any) -> str:
    """Replaces Jinja's `tojson`, which escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **settings)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
