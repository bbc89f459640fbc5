"""A checkpoint's vision encoder. Each family names the same few sizes in its own way."""

import math
from typing import Any

from kvreplay.cost.catalogue.configs.config import Fields
from kvreplay.cost.catalogue.model import VisionEncoder

_OUTER = ("mm_tokens_per_image", "spatial_merge_size")  # these may stand beside its config


def read_vision(outer: Fields) -> VisionEncoder | None:
    """None too for one that is no plain transformer, or whose config leaves out its sizes."""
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
    patch, kernel, full = (
        size("patch_size"),
        config.get("merge_kernel_size"),
        config.get("fullatt_block_indexes"),
    )
    merged = (
        math.prod(kernel)
        if isinstance(kernel, list)
        else size("spatial_merge_size", "pooling_kernel_size") ** 2
    )
    tile = 0
    if patch and (tokens := size("mm_tokens_per_image")):  # every picture is scaled to one size
        tile = (size("image_size") // patch) ** 2
        merged = tile // tokens
    elif patch and (ratio := config.get("pixel_shuffle_ratio")):  # Llama 4 cuts it into tiles
        tile, merged = (size("image_size") // patch) ** 2, round(ratio**-2)
    has_windows = isinstance(full, list) and patch > 0
    return VisionEncoder(
        layers=layers,
        hidden_size=hidden,
        ffn_width=width,
        gated=config.get("hidden_act") == "silu"
        or config.get("model_type") == "gemma4_vision"
        or "vision_encoder" in outer,
        patches_per_token=max(merged, 1),
        tile_patches=tile,
        window_layers=max(layers - len(full or ()), 0) if has_windows else 0,
        window_patches=(size("window_size") // patch) ** 2 if has_windows else 0,
    )
