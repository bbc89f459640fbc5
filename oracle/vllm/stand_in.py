"""vLLM's whole server on a CPU. Only the model is a stand-in, whose steps sleep.

python -m oracle.vllm.stand_in serve MODEL FLAGS...

STAND_IN_BLOCKS is the KV pool. With STAND_IN_AGENT set, a step also takes time for its tokens and
their context, and a reply that may end is a call of a tool or a sentence. With STAND_IN_CONFIG
set, it prints the resolved config and ends.
"""

import json
import os
import random
import sys
import time
from collections.abc import Iterator
from concurrent.futures import Future
from itertools import chain, repeat
from typing import Any

os.environ["VLLM_TARGET_DEVICE"] = "cpu"

import torch
from transformers import AutoTokenizer
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import ModelRunnerOutput

STEP_S, TOKEN, BLOCK_SIZE = 0.02, 260, 16
TOKEN_S, CONTEXT_TOKEN_S = 1e-4, 1e-6
IS_AGENT = bool(os.environ.get("STAND_IN_AGENT"))
# It would turn off what a CPU cannot do, and choose its own blocks.
CpuPlatform.check_and_update_config = classmethod(lambda *_: None)


class StandIn(Executor):
    def _init_executor(self) -> None:
        self.kv = AttentionSpec(
            block_size=BLOCK_SIZE, num_kv_heads=1, head_size=1, dtype=torch.float16
        )
        self.prompt_tokens: dict[str, int] = {}
        self.replies: dict[str, Iterator[int]] = {}
        self.output = ModelRunnerOutput(req_ids=[])
        self.tokenizer = AutoTokenizer.from_pretrained(self.model_config.tokenizer)

    def reply(self, request: Any) -> Iterator[int]:
        if not IS_AGENT or request.sampling_params.ignore_eos:
            return repeat(TOKEN)
        draw = random.Random(str(request.prompt_token_ids))
        text = " ".join(draw.choices(("the", "file", "has", "one", "test"), k=draw.randint(15, 60)))
        if draw.random() < 0.7:
            call = json.dumps({"name": "read", "arguments": {"path": text}})
            text = f"<tool_call>\n{call}\n</tool_call>"
        return chain(self.tokenizer.encode(text), repeat(self.tokenizer.eos_token_id))

    @classmethod
    def supports_async_scheduling(cls) -> bool:
        return True

    def collective_rpc(self, method: Any, *_: Any, **__: Any) -> list[Any]:
        answers = {
            "get_kv_cache_layer_configs": {"layer": FullAttentionManager.layer_config(self.kv)},
            "determine_available_memory": self.kv.page_size_bytes
            * (int(os.environ["STAND_IN_BLOCKS"]) + 1),
            "extensible_kv_cache_unsupported_reason": "there is no GPU",
            "get_supported_kv_cache_layouts": ["LBHNC"],
            "get_supported_tasks": ("generate",),
        }
        return [] if method == "compile_or_warm_up_model" else [answers.get(method)]

    def execute_model(self, step: Any, non_block: bool = False) -> Any:
        cached, new = step.scheduled_cached_reqs, step.scheduled_new_reqs
        self.prompt_tokens |= {each.req_id: len(each.prompt_token_ids) for each in new}
        self.replies |= {each.req_id: self.reply(each) for each in new}
        computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        computed |= {each.req_id: each.num_computed_tokens for each in new}
        scheduled = step.num_scheduled_tokens
        sampled = [
            [next(self.replies[r])] if computed[r] + n >= self.prompt_tokens[r] else []
            for r, n in scheduled.items()
        ]
        self.output = ModelRunnerOutput(req_ids=list(scheduled), sampled_token_ids=sampled)
        work_s = sum(n * TOKEN_S + computed[r] * CONTEXT_TOKEN_S for r, n in scheduled.items())
        time.sleep(STEP_S + work_s * IS_AGENT if scheduled else 0)
        return self.sample_tokens(None, non_block)

    def sample_tokens(self, _grammar: Any, non_block: bool = False) -> Any:
        future: Future[ModelRunnerOutput] = Future()
        future.set_result(self.output)
        return future if non_block else self.output

    def check_health(self) -> None:
        pass


def resolved(words: list[str]) -> dict[str, Any]:
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    arguments = make_arg_parser(FlexibleArgumentParser()).parse_args(words)
    arguments.model = arguments.model_tag
    CpuPlatform.supports_eplb = lambda _: True
    config = AsyncEngineArgs.from_cli_args(arguments).create_engine_config(
        headless=arguments.headless
    )
    parallel, scheduler = config.parallel_config, config.scheduler_config
    transfer = config.kv_transfer_config
    inner = transfer.kv_connector_extra_config.get("connectors", ()) if transfer else ()
    return {
        "tp": parallel.tensor_parallel_size * parallel.data_parallel_size,
        "pp": parallel.pipeline_parallel_size,
        "ranks": parallel.data_parallel_size,
        "has_ep": parallel.enable_expert_parallel,
        "max_batch_tokens": scheduler.max_num_batched_tokens * parallel.data_parallel_size,
        "max_seqs": scheduler.max_num_seqs * parallel.data_parallel_size,
        "max_model_len": config.model_config.max_model_len,
        "caches_prefixes": config.cache_config.enable_prefix_caching,
        "schedules_ahead": scheduler.async_scheduling,
        "connectors": [each["kv_connector"] for each in inner]
        or ([transfer.kv_connector] if transfer else []),
    }


if __name__ == "__main__":
    if os.environ.get("STAND_IN_CONFIG"):
        print(json.dumps(resolved(sys.argv[2:])))
    else:
        from vllm.entrypoints.cli.main import main

        sys.argv += ["--distributed-executor-backend", "oracle.vllm.stand_in.StandIn"]
        main()
