"""A hybrid model's layers as its engine pages them."""

import math

from kvreplay.cache.hit_rule import Hybrid
from kvreplay.cost.catalogue.model import Model
from kvreplay.cost.deployment import Deployment

_STATE_GRID_TOKENS = 64  # kernels can save a recurrent state only at multiples of this


def is_hybrid(model: Model) -> bool:
    return 0 < model.full_layers < model.layers


def hybrid_of(deployment: Deployment, trace_block_size: int) -> Hybrid:
    """A page has as many layers as there are of full attention, so the others are padded."""
    model, rules = deployment.model, deployment.engine.cache
    hybrid = Hybrid(trace_block_size, step_tokens=deployment.rank_batch_tokens)
    if model.window:
        pages = math.ceil(model.window_layers / model.full_layers)
        hybrid = hybrid._replace(
            window=model.window.tokens,
            window_pages=pages,
            # Only vLLM is known to keep all the pages of chunked attention.
            chunked=model.window.chunked and not rules.window_pool_ratio,
        )
        if rules.window_pool_ratio:
            own_blocks = rules.window_pool_ratio * model.window_layers / model.full_layers
            full_pool = 1 / (1 + own_blocks)
            own_pool = full_pool * rules.window_pool_ratio * pages
            hybrid = hybrid._replace(own_pool=own_pool, full_pool=full_pool)
    if not (recurrent := model.recurrent):
        return hybrid
    if rules.state_pool_ratio:
        # States have their exact size there, so the pool gets back what whole pages round up.
        size = max(trace_block_size, _STATE_GRID_TOKENS)
        pages = math.ceil(deployment.state_tokens / size)
        full_pool = 1 / (1 + rules.state_pool_ratio)
        own_pool = (1 - full_pool) * pages * size / deployment.state_tokens
        return hybrid._replace(
            block_size=size, state_pages=pages, own_pool=own_pool, full_pool=full_pool
        )
    # vLLM's block is the least at which one layer's KV is as large as one layer's state.
    sharding = deployment.sharding
    layer_state_bytes = recurrent.declared_state_bytes / recurrent.layers / sharding.kv_copies
    grids = math.ceil(layer_state_bytes / sharding.layer_kv_bytes / _STATE_GRID_TOKENS)
    return hybrid._replace(
        block_size=grids * _STATE_GRID_TOKENS,
        state_pages=math.ceil(recurrent.layers / model.full_layers),
    )
