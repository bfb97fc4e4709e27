"""The settings of Megatron Bridge's `LoRA`, which other trainers pass on to it."""

from collections.abc import Callable
from typing import Any

from moeconf.model.trainer_stack import ADAPTERS, Adapters
from moeconf.readers.reading import Reading

_MOST_PATTERNS = 200
DEFAULT_SHARING = "both"
SHARING_KEYS = {"share_expert_adapters": True, "experts_shared_outer_loras": False}
"""With their defaults, in the order in which `expert_sharing` takes them."""


def expert_sharing(shares_adapters: object, shares_outer: object) -> str:
    """The value of `lora_expert_sharing`."""
    if shares_outer:
        return "outer"
    return "both" if shares_adapters else "none"


def describe_adapters(reading: Reading, argument: Callable[[str], Any], **facts: Any) -> None:
    """Tell the rules what the adapters are put on, if that is known.

    `argument` gives None for one that is not stated, and `facts` are further fields of `Adapters`.
    """
    targets, excluded = argument("target_modules"), argument("exclude_modules") or []
    if _are_patterns(targets) and _are_patterns(excluded):
        reading.views[ADAPTERS] = Adapters(tuple(targets), tuple(excluded), **facts)


def _are_patterns(value: Any) -> bool:
    if not isinstance(value, list) or len(value) > _MOST_PATTERNS:
        return False
    return all(isinstance(each, str) and "${" not in each for each in value)
