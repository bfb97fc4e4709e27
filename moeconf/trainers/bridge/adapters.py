"""The settings of Megatron Bridge's `LoRA`, which other trainers pass on to it."""

DEFAULT_SHARING = "both"
SHARING_KEYS = {"share_expert_adapters": True, "experts_shared_outer_loras": False}
"""With their defaults, in the order in which `expert_sharing` takes them."""


def expert_sharing(shares_adapters: object, shares_outer: object) -> str:
    """The value of `lora_expert_sharing`."""
    if shares_outer:
        return "outer"
    return "both" if shares_adapters else "none"
