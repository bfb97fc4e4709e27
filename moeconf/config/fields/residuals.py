"""Residual streams wider than the layers that read them."""

from dataclasses import dataclass
from typing import Annotated, Literal

from moeconf.config.declare import (
    Affects,
    Architecture,
    NonNegativeFloat,
    PositiveInt,
    Range,
    Since,
    topic,
)


@dataclass(frozen=True)
class WideResidualConfig:
    """The value of `wide_residual`. In a file it is a mapping."""

    num_streams: Annotated[int, Range(ge=2)]
    """Residual streams, each `hidden_size` wide."""

    streamwise_sigmoid_init_scale: NonNegativeFloat = 0.01
    """How far apart the streams' write gates start."""

    learned_retention: bool = False
    """Let each stream fade by a learnt factor at every layer."""

    retention_init: NonNegativeFloat = 0.999
    """Starting value of that factor."""

    retention_max_forget: NonNegativeFloat = 0.10
    """Furthest that the factor may fall below 1."""


@topic
class ResidualsFields:
    """Hyper-connections (mHC) and wide residuals."""

    enable_mhc_connections: Annotated[bool, Architecture, Since("0.20")] = False
    """Carry several residual streams, mixed at each layer by a learnt doubly stochastic matrix."""

    mhc_num_residual_streams: Annotated[PositiveInt, Since("0.20"), Affects.MODEL] = 4
    """How many streams hyper-connections carry."""

    mhc_sinkhorn_iterations: Annotated[PositiveInt, Since("0.20"), Affects.MODEL] = 20
    """Rounds of row and column normalization that produce the mixing matrix."""

    mhc_init_gating_factor: Annotated[NonNegativeFloat, Since("0.20"), Affects.MODEL] = 0.01
    """Starting weight of the part of the mixing that depends on the input."""

    use_fused_mhc: Annotated[bool, Since("0.20")] = False
    """Run hyper-connections on fused kernels."""

    mhc_fused_backend: Annotated[Literal["auto", "native", "triton", "cutile"], Since("0.20")] = (
        "auto"
    )
    """Which fused kernels; `auto` takes the quickest that is installed."""

    mhc_recompute_layer_num: Annotated[PositiveInt | None, Since("0.20")] = None
    """Layers whose hyper-connections are recomputed together. Unset means all on the stage."""

    mhc_recompute_attn_cuda_graph_split: Annotated[bool, Since("0.21")] = False
    """Leave the mixing of streams outside attention's CUDA graph, so that it can be recomputed."""

    mhc_norm_eps_inside_sqrt: Annotated[bool, Since("0.21"), Affects.MODEL] = False
    """The norm before the mixing adds its epsilon under the root, as RMSNorm does."""

    mhc_keep_mappings_in_fp32: Annotated[bool, Since("0.21"), Affects.PRECISION] = False
    """Mix the streams in float32."""

    mhc_learned_output_contract: Annotated[bool, Since("0.21"), Affects.MODEL] = True
    """After the last layer, merge the streams with learned gates instead of by their mean."""

    wide_residual: Annotated[WideResidualConfig | None, Architecture, Since("0.20")] = None
    """Carry several residual streams, with learnt gates by which each layer reads and writes
    them."""

    residual_stream_recompute_num_layers: Annotated[PositiveInt | None, Since("0.20")] = None
    """Layers whose wide residuals are recomputed together. Unset means all on the stage."""
