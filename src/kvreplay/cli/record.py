"""`kvreplay record`."""

from importlib.util import find_spec
from typing import Any

from kvreplay.cli.flags import with_options
from kvreplay.errors import UsageError
from kvreplay.record.options import ProxyOptions, RecordOptions


@with_options(ProxyOptions, RecordOptions)
def command(**options: Any) -> None:
    """Record a trace of live traffic, as a proxy in front of an OpenAI or Anthropic style server.

    Example: kvreplay record --upstream http://127.0.0.1:8000 --out traffic.jsonl
    """
    proxy, recording = ProxyOptions.take(options), RecordOptions.take(options)
    if not all(map(find_spec, ("aiohttp", "brotli", "starlette", "uvicorn", "wsproto"))):
        raise UsageError("record needs: pip install 'kvreplay[record]'")
    from kvreplay.record.serve import serve

    serve(proxy, recording)
