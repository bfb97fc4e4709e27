"""The kernel families that are written for one generation of GPUs.

Every other GPU gets the portable kernels. To add a family, add its row here and its modules in
`moeconf_kernels.fused`; `families.py` there says which.
"""

from typing import NamedTuple


class TunedFamily(NamedTuple):
    name: str
    """Of its modules, and in a layer's plan."""
    generation: str
    has_fp8: bool


TUNED = {(9, 0): TunedFamily("hopper", "Hopper", has_fp8=True)}
"""By NVIDIA's compute capability."""
TUNED_FOR_FP8 = {capability: family for capability, family in TUNED.items() if family.has_fp8}


def name_gpus(families: dict[tuple[int, int], TunedFamily]) -> str:
    """Such as "Hopper (sm_90)"."""
    names = (f"{each.generation} (sm_{major}{minor})" for (major, minor), each in families.items())
    return " or ".join(names)
