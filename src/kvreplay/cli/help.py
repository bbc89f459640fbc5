"""Every command: `--help` with the options grouped by topic, and a warning for a repeated one."""

from collections import Counter
from functools import partial
from typing import Any, get_args

from typer.core import TyperCommand, TyperGroup

from kvreplay.experiment.options import PD_ROLES, PoolOptions
from kvreplay.report.terminal.console import warn

# The most used come first. An option that is not listed is the command's own, and joins COMMON.
COMMON = "Common options"
TOPICS = {
    COMMON: "cache model gpu gpus tp layout router slo_ttft slo_tpot",
    "Output": "details as_json json csv plot out timeline",
    "Load": "speedup growth sessions duration resample concurrency follow_turns warmup",
    "The target, and prices": "attainment window seeds spare headroom price",
    "Classes of request": "class_by class_ keep",
    "A fleet that changes": "router_delay fail autoscale",
    "Caches": "tier ttl hit_rule reuse_replies partial_blocks",
    "Model and parallelism": (
        "dtype kv_dtype ep cp attention_dp redundant_experts no_ep_overlap gpu_link cost"
    ),
    "Engine": (
        "engine scheduler scheduler_recv_interval queue kv_pool gpu_memory_utilization "
        "max_batch_tokens max_seqs max_num_batched_tokens max_num_seqs "
        "draft_tokens acceptance_rate"
    ),
    "Prefill and decode split": "link overlap_transfer conditional_tokens prefill_replicas",
    **{
        f"The {role} pool": " ".join(n for n in PoolOptions.__struct_fields__ if n.startswith(role))
        for role in PD_ROLES
    },
    "Reading the trace": (
        "format block_size time_unit column prompts tokenizer shared_ids skip_bad rate "
        "spread_ties seed"
    ),
    "Where the work runs": "workers dask",
}
_FEWEST_TO_GROUP = 13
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
        options = {str(p.name): p for p in parameters if p.param_type_name == "option"}
        if len(options) < _FEWEST_TO_GROUP:
            super().format_options(ctx, formatter)
            return
        sections = {"Arguments": [p for p in parameters if p.param_type_name == "argument"]}
        for topic, names in TOPICS.items():
            sections[topic] = [options.pop(name) for name in names.split() if name in options]
        show_help = options.pop("help")
        sections[COMMON] = [*options.values(), *sections[COMMON], show_help]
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
