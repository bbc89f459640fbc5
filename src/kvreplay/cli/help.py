"""Every command: a short `--help`, all the options by topic, and a warning for a repeated one."""

from collections import Counter
from functools import partial
from typing import Any, get_args

from typer.core import TyperCommand, TyperGroup

from kvreplay.config.options import Topic
from kvreplay.report.terminal.console import warn

_FEWEST_TO_GROUP = 15
_HELP_ALL = "--help-all"
# These stand under another topic in the full help, and a newcomer needs them too.
_BASIC = {"--json", "--out", "--growth", "--price", "--emit", "--for", "--sent", "--host", "--port"}
_BASIC_TO_INSPECT = {"--format", "--time-unit", "--block-size", "--column", "--tokenizer"}
_NEED_NO_READING = (str | None, list[str], list[str] | None, bool, bool | None)


class GroupedHelp(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if _HELP_ALL in args:
            ctx.meta[_HELP_ALL], args = True, ["--help"]
        values, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, times in Counter(given).items():
            if times > 1 and not option.multiple:
                value = values[str(option.name)]
                last = f", {value}" if isinstance(value, str) else ""
                warn([f"{option.opts[0]} is given {times} times, and only the last counts{last}"])
        _take_text_as_given(self, ctx)
        rest: list[str] = super().parse_args(ctx, args)
        return rest

    def format_options(self, ctx: Any, formatter: Any) -> None:
        parameters = self.get_params(ctx)
        if len(parameters) < _FEWEST_TO_GROUP:
            super().format_options(ctx, formatter)
            return
        sections: dict[str, list[Any]] = {"Arguments": []} | {topic.value: [] for topic in Topic}
        basic, left_out = _BASIC | (_BASIC_TO_INSPECT if self.name == "inspect" else set()), 0
        for each in parameters:
            topic = getattr(each, "rich_help_panel", None) or Topic.COMMON.value
            if each.param_type_name == "argument":
                sections["Arguments"].append(each)
            elif _HELP_ALL in ctx.meta:
                sections[topic].append(each)
            elif topic == Topic.COMMON.value or each.opts[0] in basic:
                sections[Topic.COMMON.value].append(each)
            else:
                left_out += each.get_help_record(ctx) is not None
        for title, members in sections.items():
            if records := [record for each in members if (record := each.get_help_record(ctx))]:
                with formatter.section(title):
                    formatter.write_dl(records)
        if left_out:
            formatter.write_paragraph()
            formatter.write_text(f"{left_out} more options: {ctx.command_path} {_HELP_ALL}")


class Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        args = ["--help"] if args == [_HELP_ALL] else args  # a group's help is always whole
        _take_text_as_given(self, ctx)
        rest: list[str] = super().parse_args(ctx, args)
        return rest


def _take_text_as_given(command: Any, ctx: Any) -> None:
    """Typer would load pydantic to check each value, which takes a quarter of a short run."""

    def process(parameter: Any, usual: Any, ctx: Any, value: Any) -> Any:
        declared = get_args(command.callback.__wrapped__.__annotations__.get(parameter.name))
        if value is None or value == ():
            return usual(ctx, value) if parameter.required else None
        if parameter.callback or not declared or declared[0] not in _NEED_NO_READING:
            return usual(ctx, value)
        return list(value) if isinstance(value, tuple) else value

    for each in command.get_params(ctx):
        each.process_value = partial(process, each, each.process_value)
