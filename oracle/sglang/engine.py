"""Builds SGLang's `Scheduler` on a one-layer Llama with random weights, which is never run."""

import json
import os
from pathlib import Path

from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.server_args import PortArgs, ServerArgs

from oracle.records import Settings

EOS = 0
# What arg_groups/parallel_hook.py multiplies by. Real attention ranks would each need a process.
DATA_PARALLEL_CONSERVATIVENESS = 0.3
PRIORITIES = {
    "enable_priority_scheduling": True,
    "schedule_low_priority_values_first": True,
    "disable_priority_preemption": True,
}


def build_scheduler(
    settings: Settings, vocabulary: int, priorities: bool, folder: Path
) -> Scheduler:
    """With SGLang's defaults but for the settings. A process can build only one."""
    model = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_attention_heads": 1,
        "vocab_size": vocabulary,
        "eos_token_id": EOS,
        "max_position_embeddings": settings.max_context_tokens,
    }
    (folder / "config.json").write_text(json.dumps(model))
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = (folder / "ranks").as_uri()
    has_ranks = settings.attention_ranks > 1
    arguments = ServerArgs(
        model_path=str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        device="cpu",
        attention_backend="torch_native",
        grammar_backend="none",
        nccl_port=1,  # unused, as the one rank meets itself in a file
        log_level="critical",
        page_size=settings.block_size,
        max_total_tokens=settings.pages * settings.block_size,
        chunked_prefill_size=settings.max_batch_tokens,
        max_running_requests=settings.max_seqs,
        disable_overlap_schedule=not settings.schedules_ahead,
        schedule_conservativeness=DATA_PARALLEL_CONSERVATIVENESS if has_ranks else 1.0,
        **(PRIORITIES if priorities else {}),
    )
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0))
    return Scheduler(arguments, PortArgs.init_new(arguments))
