"""Every command: `--help` with the options grouped by topic, and a warning for a repeated one."""

from collections import Counter
from functools import partial
from typing import Any, get_args

from typer.core import TyperCommand, TyperGroup

from kvreplay.config.options import Topic
from kvreplay.report.terminal.console import warn

_FEWEST_TO_GROUP = 15
_NEED_NO_READING = (str | None, list[str], list[str] | None, bool, bool | None)


class GroupedHelp(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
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
        for each in parameters:
            topic = getattr(each, "rich_help_panel", None) or Topic.COMMON.value
            sections["Arguments" if each.param_type_name == "argument" else topic].append(each)
        for title, members in sections.items():
            if records := [record for each in members if (record := each.get_help_record(ctx))]:
                with formatter.section(title):
                    formatter.write_dl(records)


class Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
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
