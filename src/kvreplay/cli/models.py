"""`kvreplay models`."""

from typing import Annotated

import typer

from kvreplay.cli.flags import JsonFlag


def command(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MODEL]...", help="Names, config.json or model files to describe."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the catalogue's models, or describe the given ones.

    With --json, each entry's "model" is a model file that --model accepts.

    Example: kvreplay models deepseek-r1 path/to/config.json
    """
    from kvreplay.cost.catalogue.lookup import load_model, model_names
    from kvreplay.report.terminal.catalogue import model_summary, models_table
    from kvreplay.report.terminal.console import show, show_json

    models = [load_model(name) for name in names or model_names()]
    if as_json:
        show_json([model_summary(model) for model in models])
    else:
        show(
            models_table(models),
            "KV is in BF16, of the layers that keep a cached token. --json gives the rest.",
        )
