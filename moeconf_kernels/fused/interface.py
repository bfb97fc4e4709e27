"""What a kernel family must offer."""

from typing import Protocol

from torch import Tensor

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused.routing import Routing


class UnknownFamilyError(ValueError):
    """The environment asks for a family that cannot be forced."""


class Family(Protocol):
    """The grouped GEMMs that `mlp` builds both passes from. A module or an object can be one.

    A weight is [experts, columns, depth], so a dgrad is handed its transpose. All other tensors
    are contiguous and aligned. Rows that have no expert are left unwritten.
    """

    def gemm(
        self, source: Tensor, weight: Tensor, bias: Tensor | None, routing: Routing, gather: bool
    ) -> Tensor:
        """Each row times its expert's weight. With `gather`, `source` has a row for each token."""

    def gemm_activation(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        routing: Routing,
        activation: Activation,
        keep: bool,
    ) -> tuple[Tensor | None, Tensor]:
        """fc1 of the gathered tokens: the pre-activation if it is to be kept, and the activation.

        Only this family's `gemm` reads the activation.
        """

    def gemm_dactivation(
        self,
        grad_y: Tensor,
        weight: Tensor,
        preact: Tensor,
        weights: Tensor,
        routing: Routing,
        activation: Activation | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """fc2's dgrad, taken back through the activation (None is the identity).

        Returns the gradient of `preact`, the activation times the routing weight, and float32
        shares [rows, any] that add up to the gradient of each row's routing weight.
        """

    def wgrad(self, by_token: Tensor, by_row: Tensor, routing: Routing, out: Tensor) -> None:
        """Write each expert's `by_token[its tokens].T @ by_row[its rows]` to `out`."""
