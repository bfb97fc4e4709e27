"""Frozen expert weights in 4 and 8 bits, in plain torch.

`formats` turns values into codes and scales and back. `matrices` is a weight in that form, as the
kernels and the reference read it. `weight` is the tensor that users hold, and `packing` makes one.
"""

from moeconf_kernels.packed.formats import FORMATS, FormatName
from moeconf_kernels.packed.packing import pack_experts
from moeconf_kernels.packed.weight import PackedExperts

__all__ = ["FORMATS", "FormatName", "PackedExperts", "pack_experts"]
