"""`kvreplay serve`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from kvreplay.cli.flags import with_options
from kvreplay.cli.run import RunOutput
from kvreplay.config.options import option_names
from kvreplay.errors import UsageError
from kvreplay.experiment.options import NEED_A_TRACE, RUN_OPTIONS
from kvreplay.files.outputs import check_output
from kvreplay.files.saved import SERVED
from kvreplay.live.options import ServeOptions

_NEEDED = ("httptools", "prometheus_client", "starlette", "uvicorn", "uvloop", "zmq")


@with_options(*RUN_OPTIONS, without=NEED_A_TRACE - option_names(ServeOptions))
def command(server: ServeOptions, output: RunOutput, **options: Any) -> None:
    """Serve simulated replicas behind vLLM's or SGLang's API, for real routers and clients.

    Example: kvreplay serve --model llama-3.1-8b --gpus 4 --port 8000
    """
    if not all(map(find_spec, _NEEDED)):
        raise UsageError("serve needs: pip install 'kvreplay[serve]'")
    from kvreplay.live.cluster import LiveCluster
    from kvreplay.live.server import serve
    from kvreplay.record.listening import say
    from kvreplay.trace.tools.write import PARQUET_MARK, write_parquet

    cluster = LiveCluster(server.speedup, options | {"timeline": output.timeline})
    output.check_run()
    trace_path = None if output.out is None else Path(output.out) / SERVED
    if trace_path and not output.force:
        check_output(trace_path, PARQUET_MARK)
    if (result := serve(cluster, server)) is None:
        return say("no request came, so there is no report")
    try:
        output.deliver_run(result)
    finally:
        if trace_path:
            write_parquet(result.trace, str(trace_path), output.force)
