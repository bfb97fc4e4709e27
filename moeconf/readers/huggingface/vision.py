"""The size of a model's vision tower, which takes memory beside the language model."""

from collections.abc import Mapping
from typing import Any

_DEPTH = ("depth", "num_hidden_layers", "vt_num_hidden_layers", "layers")
_WIDTH = ("embed_dim", "vt_hidden_size", "hidden_size", "width")
_INNER = ("intermediate_size", "vt_intermediate_size")
_LARGEST = 2**20


def tower_parameters(config: Mapping[str, Any]) -> int | None:
    """Its layers and patch mergers, counted as a plain vision transformer's.

    None for a model without a tower, and 0 where the config does not give its size.
    """
    thinker = config.get("thinker_config")
    tower = (thinker if isinstance(thinker, dict) else config).get("vision_config")
    if not isinstance(tower, dict):
        return None

    def size(*names: str) -> int:
        sizes = (tower.get(name) for name in names)
        return next((n for n in sizes if type(n) is int and 0 < n < _LARGEST), 0)

    depth, width = size(*_DEPTH), size(*_WIDTH)
    if not (depth and width):
        return 0
    layer = 4 * width * width + 2 * width * (size(*_INNER) or 4 * width)
    merged = width * size("spatial_merge_size") ** 2
    deep = tower.get("deepstack_visual_indexes")
    mergers = 1 + (len(deep) if isinstance(deep, list) else 0)
    return depth * layer + mergers * merged * (merged + size("out_hidden_size"))
