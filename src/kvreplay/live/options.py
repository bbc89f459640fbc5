"""The options of `kvreplay serve`."""

from typing import Annotated

from msgspec import Meta

from kvreplay.config.options import Options, Topic


class ServeOptions(Options, frozen=True, kw_only=True):
    host: Annotated[str, Topic.SERVER("The address to listen on.", "ADDRESS")] = "127.0.0.1"
    port: Annotated[
        int,
        Topic.SERVER(
            "Replica i listens on this + i, and the front door on the next; 0 takes free ones.",
            ge=0,
            le=65535,
        ),
    ] = 8000
    kv_events_port: Annotated[
        Annotated[int, Meta(ge=0, le=65535)] | None,
        Topic.SERVER(
            "The first of the ports that publish KV events, which hold the prompts' tokens. "
            "[default: free ones on loopback, and otherwise none]",
            "PORT",
        ),
    ] = None
    served_model_name: Annotated[
        tuple[str, ...],
        Topic.SERVER("What clients call the model. Repeatable. [default: --model]", "NAME"),
    ] = ()
    tokenizer: Annotated[
        str | None,
        Topic.SERVER(
            "Hub name, folder or tokenizer.json, with its chat template beside it. "
            "[default: 4 bytes a token]",
            "NAME",
        ),
    ] = None
    speedup: Annotated[
        float, Topic.SERVER("Simulated seconds in each second of the clock.", ge=1e-3, le=1e4)
    ] = 1.0
