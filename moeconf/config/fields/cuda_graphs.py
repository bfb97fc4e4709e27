"""Capturing work in CUDA graphs."""

from typing import Annotated, Literal

from moeconf.config.declare import Deprecated, NonNegativeInt, PositiveInt, topic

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

    cuda_graph_impl: Literal["none", "local", "transformer_engine", "full_iteration"] = "none"
    """Who captures graphs: Megatron or Transformer Engine layer by layer, or Megatron for a whole
    step's passes at once."""

    cuda_graph_modules: GraphModules = "full"
    """Parts of a layer to capture, as a list or joined by commas. Empty or `full` captures the
    whole layer."""

    inference_cuda_graph_scope: Literal["none", "layer", "block"] | None = None
    """What one inference graph covers. Unset means `layer` for the `local` implementation, else
    `none`."""

    cuda_graph_warmup_steps: NonNegativeInt = 3
    """Ordinary steps to run before capturing."""

    cuda_graph_use_single_mempool: bool = True
    """Whole-step graphs and the optimizer's graph draw on one memory pool."""

    cuda_graph_retain_backward_graph: bool = False
    """Keep autograd's graph alive while capturing the backward pass, which some modules need."""

    cuda_graph_thd_max_packed_sequences: PositiveInt | None = None
    """Fixed number of document slots in a packed batch. Padding takes one of them."""

    enable_cuda_graph: Annotated[bool, Deprecated("Use cuda_graph_impl: local.")] = False
    """Earlier way to choose Megatron's own graphs."""

    external_cuda_graph: Annotated[bool, Deprecated("Use cuda_graph_impl: transformer_engine.")] = (
        False
    )
    """Earlier way to choose Transformer Engine's graphs."""

    cuda_graph_scope: Annotated[GraphModules, Deprecated("Use cuda_graph_modules.")] = None
    """Earlier name of `cuda_graph_modules`."""
