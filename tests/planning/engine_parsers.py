"""Gives command lines to an engine's own parser, from its unpacked wheel. launch_cases.py runs it.

It needs torch, transformers, fastapi, openai and openai-harmony. Other packages get a stand-in.
"""

import argparse
import json
import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from unittest.mock import MagicMock

ENGINES = ("vllm", "sglang", "vllm_router", "sglang_router")


class Anything(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return MagicMock()

    def __call__(cls, *_, **__):
        return MagicMock()

    def __getitem__(cls, _):
        return cls


class StandIn(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Anything(name, (), {})


class StandIns(MetaPathFinder, Loader):
    """Only for what the engine itself imports, so that other packages see what is missing."""

    def find_spec(self, name, path, target=None):
        frame = sys._getframe(1)
        while frame.f_globals["__name__"].startswith(("importlib", "_frozen")):
            frame = frame.f_back
        is_import = frame.f_code.co_name in ("<module>", "_load")  # the second is a lazy one
        if is_import and frame.f_globals["__name__"].split(".")[0] in ENGINES:
            return (
                None if name.split(".")[0] in ENGINES else ModuleSpec(name, self, is_package=True)
            )
        return None

    def create_module(self, spec):
        return StandIn(spec.name)

    def exec_module(self, module):
        pass


def parser_of(engine, part):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    if part == "router":
        import_module(f"{engine}_router.router_args").RouterArgs.add_cli_args(parser)
    elif engine == "sglang":
        import_module("sglang.srt.server_args").ServerArgs.add_cli_args(parser)
    else:
        platforms = import_module("vllm.platforms")
        platforms.current_platform.device_type = "cpu"  # its defaults ask for a device
        own = import_module("vllm.utils.argparse_utils").FlexibleArgumentParser(allow_abbrev=False)
        parser = import_module("vllm.entrypoints.common.cli_args").make_arg_parser(own)
    return parser


if __name__ == "__main__":
    engine, part, *wheels = sys.argv[1:]
    sys.path[:0] = wheels
    sys.meta_path.append(StandIns())
    if (
        engine == "sglang"
    ):  # its models' configs need torchvision, and its parser needs none of them
        sys.modules["sglang.srt.arg_groups.model_overrides"] = StandIn("model_overrides")
    parser = parser_of(engine, part)
    for words in json.load(sys.stdin):
        program = 3 if words[0] == "python" else 2 if words[1] == "serve" else 1
        parser.parse_args(words[program:])
    print(engine, part, "accepted")
