"""A checkpoint's vision encoder. Each family names the same few sizes in its own way."""

import math
from typing import Any

from kvreplay.cost.catalogue.configs.config import Fields
from kvreplay.cost.catalogue.model import VisionEncoder

_OUTER = ("mm_tokens_per_image", "spatial_merge_size")  # these may be outside `vision_config`


def read_vision(outer: Fields) -> VisionEncoder | None:
    """None if there is no encoder, it is no plain transformer, or its sizes are left out."""
    config = outer.get("vision_config") or outer.get("vision_encoder")
    if not isinstance(config, dict):
        return None

    def size(*names: str) -> int:
        values: list[Any] = [
            each.get(name)
            for each in (config, outer)
            for name in names
            if each is config or name in _OUTER
        ]
        return next((value for value in values if type(value) is int and value > 0), 0)

    layers = size("vt_num_hidden_layers", "num_hidden_layers", "depth")
    hidden = size("vt_hidden_size", "embed_dim", "hidden_size")
    width = size("vt_intermediate_size", "intermediate_size") or hidden * size("mlp_ratio")
    if not (layers and hidden and width):
        return None
    patch, kernel = size("patch_size"), config.get("merge_kernel_size")
    side = size("spatial_merge_size", "pooling_kernel_size")
    merged = math.prod(kernel) if isinstance(kernel, list) else side**2
    tile = 0
    if patch and (tokens := size("mm_tokens_per_image")):  # every picture is scaled to one size
        tile = (size("image_size") // patch) ** 2
        merged = tile // tokens
    elif patch and (ratio := config.get("pixel_shuffle_ratio")):  # Llama 4 cuts it into tiles
        tile, merged = (size("image_size") // patch) ** 2, round(ratio**-2)
    full = config.get("fullatt_block_indexes")
    has_windows = isinstance(full, list) and patch > 0
    is_gated_family = config.get("model_type") == "gemma4_vision" or "vision_encoder" in outer
    return VisionEncoder(
        layers=layers,
        hidden_size=hidden,
        ffn_width=width,
        gated=is_gated_family or config.get("hidden_act") == "silu",
        patches_per_token=max(merged, 1),
        tile_patches=tile,
        window_layers=max(layers - len(full or ()), 0) if has_windows else 0,
        window_patches=(size("window_size") // patch) ** 2 if has_windows else 0,
    )
