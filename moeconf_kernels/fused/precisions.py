"""The precisions in which the experts run."""

from collections.abc import Callable
from typing import NamedTuple

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused import families, mlp
from moeconf_kernels.fused.fp8 import families as fp8_families
from moeconf_kernels.fused.fp8 import mlp as fp8_mlp
from moeconf_kernels.fused.passes import Passes
from moeconf_kernels.fused.scattered import AnyMatrices


class Precision(NamedTuple):
    passes: Passes
    family_for: Callable[[AnyMatrices, Activation | None], object]
    """The GEMMs for a weight, given the activation that is fused into them."""


PLAIN = Precision(mlp, families.family_for)
"""In the weights' own dtype."""
FP8 = Precision(fp8_mlp, lambda weight, _: fp8_families.family_for(weight.device))
