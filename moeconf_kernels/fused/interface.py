"""What a kernel family must offer."""

from typing import NamedTuple, Protocol

from torch import Tensor

from moeconf_kernels.activation import Activation
from moeconf_kernels.fused.routing import AnyRouting
from moeconf_kernels.fused.scattered import AnyMatrices, Matrices


class UnknownFamilyError(ValueError):
    """The environment asks for a family that cannot be forced."""


class Misfit(NamedTuple):
    """Why a tuned family does not take a weight."""

    reason: str
    unexpected: bool
    """The user may not know that this costs speed."""


class LowRank(NamedTuple):
    """An adapter's term in a GEMM: each of `rows` times its expert's `factor`."""

    rows: Tensor
    """[rows, rank], never gathered. The rank is a power of two, and 16 or more."""
    factor: Tensor
    """[experts or 1, columns, rank]: dense, and transposed in memory if the weight is."""


class Family(Protocol):
    """The grouped GEMMs that `mlp` builds both passes from. A module or an object can be one.

    A weight is [experts, columns, depth], stacked, scattered or packed, so a dgrad is handed its
    transpose. All other tensors are contiguous and aligned. Rows that have no expert are left
    unwritten. Under `SortedRows`, a tensor with a row for each token is read in order.
    A `low_rank` term joins the sum, so it comes before the scale and the activation.
    """

    def gemm(
        self,
        source: Tensor,
        weight: AnyMatrices,
        bias: Tensor | None,
        routing: AnyRouting,
        gather: bool,
        scale: Tensor | None = None,
        low_rank: LowRank | None = None,
    ) -> Tensor:
        """Each row times its expert's weight. With `gather`, `source` has a row for each token.

        `scale` holds a factor for each row, which applies after the bias.
        """

    def gemm_activation(
        self,
        x: Tensor,
        weight: AnyMatrices,
        bias: Tensor | None,
        routing: AnyRouting,
        activation: Activation,
        keep: bool,
        low_rank: LowRank | None = None,
    ) -> tuple[Tensor | None, Tensor]:
        """fc1 of the gathered tokens: the pre-activation if it is to be kept, and the activation.

        Only this family's `gemm` reads the activation.
        """

    def gemm_dactivation(
        self,
        grad_y: Tensor,
        weight: AnyMatrices,
        preact: Tensor,
        weights: Tensor,
        routing: AnyRouting,
        activation: Activation | None,
        low_rank: LowRank | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """fc2's dgrad, taken back through the activation (None is the identity).

        Returns the gradient of `preact`, the activation times the routing weight, and float32
        shares [rows, any] that add up to the gradient of each row's routing weight.
        """

    def wgrad(
        self,
        by_token: Tensor,
        by_row: Tensor,
        routing: AnyRouting,
        out: Matrices,
        accumulate: bool = False,
    ) -> None:
        """Write each expert's `by_token[its tokens].T @ by_row[its rows]` to `out`.

        With `accumulate` it is added to `out`, which may then be scattered, or of another dtype.
        """
