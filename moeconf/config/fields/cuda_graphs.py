"""Capturing work in CUDA graphs."""

from typing import Annotated, Literal

from moeconf.config.declare import (
    Default,
    Deprecated,
    Formerly,
    NonNegativeInt,
    Only,
    PositiveInt,
    Since,
    topic,
)

GraphModule = Literal[
    "attn",
    "mlp",
    "moe",
    "moe_router",
    "moe_preprocess",
    "mamba",
    "full",
    "full_iteration",
    "full_iteration_inference",
]
# The plain string is for names joined by commas; a rule checks each of them.
GraphModules = GraphModule | list[GraphModule] | str | None


@topic
class CudaGraphsFields:
    """CUDA graphs."""

    cuda_graph_impl: Annotated[
        Literal["none", "local", "transformer_engine", "full_iteration"],
        Only(("full_iteration",), since="0.18"),
    ] = "none"
    """Who captures graphs: Megatron or Transformer Engine layer by layer, or Megatron for a whole
    step's passes at once."""

    cuda_graph_modules: Annotated[GraphModules, Since("0.18"), Formerly("cuda_graph_scope")] = (
        "full"
    )
    """Parts of a layer to capture, as a list or joined by commas. Empty or `full` captures the
    whole layer."""

    inference_cuda_graph_scope: Annotated[
        Literal["none", "layer", "block"] | None, Since("0.18")
    ] = None
    """What one inference graph covers. Unset means `layer` for the `local` implementation, else
    `none`."""

    cuda_graph_warmup_steps: NonNegativeInt = 3
    """Ordinary steps to run before capturing."""

    cuda_graph_use_single_mempool: Annotated[bool, Default(False, until="0.17")] = True
    """Whole-step graphs and the optimizer's graph draw on one memory pool."""

    cuda_graph_retain_backward_graph: bool = False
    """Keep autograd's graph alive while capturing the backward pass, which some modules need."""

    cuda_graph_thd_max_packed_sequences: Annotated[PositiveInt | None, Since("0.20")] = None
    """Fixed number of document slots in a packed batch. Padding takes one of them."""

    cuda_graph_pair_hybrid_layers: Annotated[bool, Since("0.21")] = False
    """In a hybrid model, one graph holds a mixer together with the MLP or MoE layer after it."""

    enable_cuda_graph: Annotated[bool, Deprecated("Use cuda_graph_impl: local.")] = False
    """Earlier way to choose Megatron's own graphs."""

    external_cuda_graph: Annotated[bool, Deprecated("Use cuda_graph_impl: transformer_engine.")] = (
        False
    )
    """Earlier way to choose Transformer Engine's graphs."""

    cuda_graph_scope: Annotated[
        GraphModules,
        Deprecated("Use cuda_graph_modules.", since="0.18"),
        Default("full", until="0.17"),
    ] = None
    """Earlier name of `cuda_graph_modules`."""
