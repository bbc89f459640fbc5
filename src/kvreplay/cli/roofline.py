"""`kvreplay roofline`: roofline questions that need no trace."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import typer

from kvreplay.cli.flags import with_options
from kvreplay.cli.help import Commands, GroupedHelp
from kvreplay.cli.output import TableOutput
from kvreplay.cost.options import HardwareOptions
from kvreplay.errors import UsageError
from kvreplay.report.terminal.console import warn
from kvreplay.roofline.options import (
    AttentionOptions,
    DecodeOptions,
    GemmOptions,
    PrefillOptions,
    StepOptions,
    ThresholdOptions,
)
from kvreplay.words.formatting import flag

if TYPE_CHECKING:
    from kvreplay.roofline.sheet import Sheet


command = typer.Typer(cls=Commands, rich_markup_mode=None)


@command.callback(invoke_without_command=True)
@with_options(HardwareOptions)
def overview(invocation: typer.Context, output: TableOutput, **options: Any) -> None:
    """Put a model, attention or a GEMM on a GPU's roofline.

    It needs no trace. Alone, it gives the decode, prefill and threshold tables at a few sizes.

    Example: kvreplay roofline --model llama-3.1-8b --gpu h100
    """
    if invocation.invoked_subcommand is None:
        from kvreplay.roofline import model

        _answer(model.overview, options, output)
        return
    outputs = {name: value or None for name, value in output.to_dict().items()}
    if early := [flag(name) for name, value in (options | outputs).items() if value is not None]:
        raise UsageError(f"put {', '.join(early)} after `{invocation.invoked_subcommand}`")


@command.command(cls=GroupedHelp)
@with_options(DecodeOptions, HardwareOptions)
def decode(output: TableOutput, **options: Any) -> None:
    """One decode step, by context length and batch.

    Example: kvreplay roofline decode --context 4k,32k --batch 1,64
    """
    from kvreplay.roofline import model

    _answer(model.decode, options, output)


@command.command(cls=GroupedHelp)
@with_options(PrefillOptions, HardwareOptions)
def prefill(output: TableOutput, **options: Any) -> None:
    """One prefill, by context length and reuse.

    Example: kvreplay roofline prefill --reuse 0,90%,99% --plot prefill.png
    """
    from kvreplay.roofline import model

    _answer(model.prefill, options, output)


@command.command(cls=GroupedHelp)
@with_options(ThresholdOptions, HardwareOptions)
def threshold(output: TableOutput, **options: Any) -> None:
    """The new tokens and reuse at which prefill turns memory-bound.

    Example: kvreplay roofline threshold --context 32k --gpu h100
    """
    from kvreplay.roofline import model

    _answer(model.threshold, options, output)


@command.command(cls=GroupedHelp)
@with_options(StepOptions, HardwareOptions)
def step(output: TableOutput, **options: Any) -> None:
    """One step, broken down by operator.

    Example: kvreplay roofline step --new 512 --cached 32k
    """
    from kvreplay.roofline import model

    _answer(model.step, options, output)


@command.command(cls=GroupedHelp)
@with_options(AttentionOptions)
def attention(output: TableOutput, **options: Any) -> None:
    """Attention by batch, and GQA's reads, writes and copies.

    Example: kvreplay roofline attention --heads 32 --kv-heads 32,8,1 --ranks 8
    """
    from kvreplay.roofline import attention as analysis

    _answer(analysis.attention, options, output)


@command.command(cls=GroupedHelp)
@with_options(GemmOptions)
def gemm(output: TableOutput, **options: Any) -> None:
    """A plain or gated GEMM, with your timings over the roof.

    Example: kvreplay roofline gemm --gpu b200 --dtype nvfp4 --gated --plot gemm.png
    """
    from kvreplay.roofline import gemm as analysis

    _answer(analysis.gemm, options, output)


def _answer(ask: Callable[..., "Sheet"], options: dict[str, Any], output: TableOutput) -> None:
    from kvreplay.report.terminal.roofline import sheet_report

    sheet = ask(**options)
    warn(sheet.warnings)
    output.show(sheet.to_dict, sheet.to_frame, sheet_report(sheet))
    if output.plot:
        from kvreplay.report.charts.roofline import sheet_plot

        output.draw(sheet_plot(sheet))
