"""Opens the ports, and serves until it is stopped."""

import asyncio
import gc
import resource
import signal
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from ipaddress import ip_address

import uvicorn
import uvloop

from kvreplay.library.run import Result
from kvreplay.live.app import Endpoints
from kvreplay.live.cluster import LiveCluster
from kvreplay.live.kv_events import KvEvents
from kvreplay.live.options import ServeOptions
from kvreplay.live.tokens import Prompter
from kvreplay.record.listening import address, listen, say, server_config
from kvreplay.report.terminal.console import warn

_LAST_WRITES_S = 1


class Listening(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """`_run` handles the signals, as streams must end before their connections can."""
        return nullcontext()


def serve(cluster: LiveCluster, options: ServeOptions) -> Result | None:
    """Serve until stopped, and return the result; None if no request came."""
    prompter, experiment = Prompter(options.tokenizer), cluster.experiment
    names = str(experiment.options["model"]), experiment.pools[0].deployment.model.name
    models = options.served_model_name or tuple(dict.fromkeys(names))
    with suppress(ValueError, OSError):  # each stream is a file
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with ExitStack() as stack:
        listeners = [
            stack.enter_context(listen(options.host, options.port and options.port + number))
            for number in range(len(cluster.machines) + 1)
        ]
        host, ports = listeners[0].getsockname()[0], [e.getsockname()[1] for e in listeners]
        if options.kv_events_port is not None or ip_address(host).is_loopback:
            events = KvEvents(cluster.simulated, host, options.kv_events_port or 0, models[0])
            cluster.kv_events = stack.enter_context(closing(events))
        app = Endpoints(cluster, prompter, models, ports[:-1])
        uvloop.run(_run(cluster, app, listeners, list(_addresses(cluster, host, ports, models[0]))))
    if not len(cluster):
        warn(cluster.notices())
        return None
    say(f"tokens left at most {cluster.lateness.p99_ms():,} ms late, at p99")
    return cluster.result()


def _addresses(cluster: LiveCluster, host: str, ports: list[int], model: str) -> Iterator[str]:
    roles, events = cluster.cluster.roles, cluster.kv_events
    for replica, port in enumerate(ports[:-1]):
        sources = events.sources(replica).values() if events else ()
        published = ", ".join(each["endpoint"] for each in sources)
        line = f"replica {replica} ({roles[replica]}): {address(host, port)}"
        yield f"{line}, KV events on {published}" if published else line
    yield f"front door ({cluster.experiment.options['router']}): {address(host, ports[-1])}"
    yield f"serving {model} as {cluster.experiment.engine.name}; Ctrl-C stops and reports"


async def _run(
    cluster: LiveCluster, app: Endpoints, listeners: list[socket.socket], banner: list[str]
) -> None:
    loop = asyncio.get_running_loop()
    server = Listening(server_config(app, lifespan="off", timeout_graceful_shutdown=_LAST_WRITES_S))
    serving = asyncio.create_task(server.serve(listeners))
    keeping_time = asyncio.create_task(cluster.keep_time())
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, keeping_time.cancel)
    gc.freeze()  # a collection that walked all that has been imported would stall every stream
    for line in banner:
        say(line)
    await asyncio.wait([serving, keeping_time], return_when=asyncio.FIRST_COMPLETED)
    cluster.stop()
    app.generator.handshakes.stop()
    server.should_exit = True
    await serving
    if not keeping_time.cancelled():
        say(f"stopped at the limit of {await keeping_time}")
