"""A hybrid model's layers as its engine pages them."""

import math

from kvreplay.cache.hit_rule import Hybrid
from kvreplay.cost.deployment import Deployment

_STATE_GRID_TOKENS = 64  # kernels can save a recurrent state only at multiples of this


def hybrid_of(deployment: Deployment, trace_block_size: int) -> Hybrid:
    """A page is as large as a block of the full-attention layers, so the others are padded."""
    model, rules, sharding = deployment.model, deployment.engine.cache, deployment.sharding
    full_pool = deployment.full_attention_share
    hybrid = Hybrid(trace_block_size, step_tokens=deployment.rank_batch_tokens, full_pool=full_pool)
    if deployment.window:
        pages = math.ceil(round(deployment.window_share, 6))
        hybrid = hybrid._replace(
            window=deployment.window,
            window_pages=pages,
            # Only vLLM is known to keep all the pages of chunked attention.
            chunked=model.window[1] and not rules.window_pool_ratio,
            own_pool=full_pool * rules.window_pool_ratio * pages,
        )
    if not model.recurrent:
        return hybrid
    if rules.state_pool_ratio:
        # States have their exact size there, so the pool gets back what whole pages round up.
        size = max(trace_block_size, _STATE_GRID_TOKENS)
        pages = math.ceil(deployment.state_tokens / size)
        own_pool = (1 - full_pool) * pages * size / deployment.state_tokens
        return hybrid._replace(block_size=size, state_pages=pages, own_pool=own_pool)
    # vLLM's block is the least at which one layer's KV is as large as one layer's state.
    state_bytes = max(kind.declared_state_bytes for kind in model.recurrent) / sharding.attention_tp
    token_bytes = sharding.rank_token_bytes / sharding.context_layers
    grids = math.ceil(state_bytes / token_bytes / _STATE_GRID_TOKENS)
    return hybrid._replace(
        block_size=grids * _STATE_GRID_TOKENS,
        state_pages=math.ceil(sum(model.recurrent.values()) / sharding.context_layers),
    )
