"""Builds vLLM's `Scheduler` without a model, a tokenizer or a GPU."""

from types import SimpleNamespace

import torch
from vllm.config import CacheConfig, ObservabilityConfig, SchedulerConfig
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import (
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, MambaSpec

from oracle.records import Settings

MAX_MODEL_LEN = 1 << 24  # so long that it limits no request


def cache_groups(settings: Settings) -> list[KVCacheGroup]:
    """Window groups, then state groups, then full attention.

    The scheduler counts pages, so one layer a group will do, of any shape.
    """
    size = settings.block_size
    kv = AttentionSpec(block_size=size, num_kv_heads=1, head_size=1, dtype=torch.float16)
    state = MambaSpec(block_size=size, shapes=((2 * size,),), dtypes=(torch.float16,))
    window_layer = SlidingWindowManager.layer_config(kv, sliding_window=settings.window)
    # Like Qwen3.5's layers, most can save one state from inside a prompt's last chunk.
    state_layer = MambaManager.layer_config(
        state,
        enable_prefix_caching=True,
        num_prefill_checkpoint_blocks=0 if settings.splits_tail else 1,
        prefill_checkpoint_alignment=None if settings.splits_tail else size,
    )
    layers = (
        [window_layer] * settings.window_groups
        + [state_layer] * settings.state_groups
        + [FullAttentionManager.layer_config(kv)] * settings.full_groups
    )
    return [KVCacheGroup.from_layers({f"layer{i}": layer}) for i, layer in enumerate(layers)]


def build_scheduler(settings: Settings, has_priorities: bool) -> Scheduler:
    """With vLLM's defaults but for the settings."""
    steps_in_flight = settings.stages + settings.schedules_ahead
    blocks = settings.pages + 1  # the null block holds nothing
    cache = CacheConfig(block_size=settings.block_size, enable_prefix_caching=True)
    cache.num_gpu_blocks = blocks
    # A real VllmConfig would load a model's files and look for a device.
    config = SimpleNamespace(
        cache_config=cache,
        scheduler_config=SchedulerConfig(
            max_model_len=MAX_MODEL_LEN,
            is_encoder_decoder=False,
            max_num_batched_tokens=settings.max_batch_tokens,
            max_num_seqs=settings.max_seqs,
            pp_microbatch_min_tokens=settings.least_chunk_tokens,
            async_scheduling=settings.schedules_ahead,
            policy="priority" if has_priorities else "fcfs",
        ),
        model_config=SimpleNamespace(
            max_model_len=MAX_MODEL_LEN,
            runner_type="generate",
            is_diffusion=False,
            is_encoder_decoder=False,
            multimodal_config=None,
            return_sampling_mask=False,
            supports_multimodal_inputs=False,
            uses_mrope=False,
        ),
        parallel_config=SimpleNamespace(
            data_parallel_index=0,
            data_parallel_size=1,
            decode_context_parallel_size=1,
            pipeline_parallel_size=settings.stages,
        ),
        observability_config=ObservabilityConfig(),
        aux_output_config=SimpleNamespace(enabled=False),
        ec_manager_config=SimpleNamespace(get_encoder_cache_manager_obj=lambda: None),
        profiler_config=SimpleNamespace(profiler=None),
        ec_events_config=None,
        ec_transfer_config=None,
        kv_events_config=None,
        kv_transfer_config=None,
        lora_config=None,
        speculative_config=None,
        watermark_config=None,
        is_mm_encoder_only=False,
        max_concurrent_batches=steps_in_flight,
        max_in_flight_tokens=steps_in_flight * settings.max_batch_tokens,
        num_hash_lookahead_tokens=0,
        num_lookahead_tokens=0,
        num_prefill_lookahead_tokens=0,
        num_scheduled_spec_tokens=0,
    )
    pool = KVCacheConfig(
        num_blocks=blocks,
        kv_cache_tensors=[],
        kv_cache_groups=cache_groups(settings),
        prefix_cache_retention_interval=cache.prefix_cache_retention_interval,
    )
    no_grammars = SimpleNamespace(accept_tokens=lambda *_: True)
    kind = AsyncScheduler if settings.schedules_ahead else Scheduler
    return kind(config, pool, no_grammars, settings.block_size)
