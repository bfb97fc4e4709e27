"""Trading time for activation memory."""

from dataclasses import field
from typing import Annotated, Literal

from moeconf.config.declare import (
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    Only,
    PositiveInt,
    Since,
    topic,
)

RecomputeModule = Literal[
    "core_attn",
    "moe_act",
    "layernorm",
    "mla_up_proj",
    "mlp",
    "moe",
    "shared_experts",
    "gdn_norm_out",
    "gdp_in_proj",
    "gdp_qkv",
    "mhc",
    "shortcut_pre_mlp_layernorm",
    "residual_stream",
    "gdn",
    "dsa_simple_routing",
    "dsa_indexer_k",
    "dsa_selected_scores",
]
OffloadModule = Literal[
    "attn_norm",
    "qkv_linear",
    "core_attn",
    "attn_proj",
    "mlp_norm",
    "expert_fc1",
    "moe_act",
    "fused_group_mlp",
    "gdp_qkv",
    "shortcut_post_norm",
]


@topic
class RecomputeFields:
    """Activation recomputation."""

    recompute_granularity: Literal["full", "selective"] | None = None
    """What the backward pass computes again instead of storing: whole layers, or the
    `recompute_modules` of every layer."""

    recompute_method: Literal["uniform", "block"] | None = None
    """For full recompute: checkpoint all layers in equal runs (`uniform`), or only the first few of
    each stage (`block`)."""

    recompute_num_layers: NonNegativeInt | None = None
    """For full recompute: layers in each run, or with `block` the layers checkpointed on each
    stage."""

    distribute_saved_activations: bool | None = False
    """Split each checkpoint's stored input over the TP ranks."""

    recompute_modules: Annotated[
        list[RecomputeModule] | None,
        Only(("gdn_norm_out",), since="0.19"),
        Only(
            ("gdp_in_proj", "gdp_qkv", "mhc", "shortcut_pre_mlp_layernorm", "residual_stream"),
            since="0.20",
        ),
        Only(("gdn", "dsa_simple_routing", "dsa_indexer_k", "dsa_selected_scores"), since="0.21"),
    ] = None
    """Parts of a layer that selective recompute covers. Unset means `[core_attn]`."""


@topic
class LayerOffloadFields:
    """Offloading whole layers' tensors to the host."""

    cpu_offloading: bool = False
    """Park what the first layers save for the backward pass in host memory."""

    cpu_offloading_num_layers: NonNegativeInt = 0
    """How many layers are parked; fewer than `num_layers`."""

    _cpu_offloading_context: object = None
    """Megatron keeps its offloading context here at run time. Leave it unset."""

    cpu_offloading_activations: bool = True
    """Include activations in what is parked."""

    cpu_offloading_weights: bool = False
    """Include weights in what is parked."""

    cpu_offloading_double_buffering: bool = False
    """Fetch parked tensors back into two alternating buffers."""

    cpu_offloading_retain_pinned_cpu_buffers: Annotated[bool, Since("0.17")] = False
    """Reuse the pinned host buffers from step to step, as graph capture needs."""


@topic
class ModuleOffloadFields:
    """Fine-grained offloading, and the paged stash for experts."""

    fine_grained_activation_offloading: bool = False
    """Park the inputs of the `offload_modules` in host memory until the backward pass."""

    offload_modules: Annotated[
        list[OffloadModule] | None,
        Only(("fused_group_mlp",), since="0.19"),
        Only(("gdp_qkv", "shortcut_post_norm"), since="0.20"),
    ] = field(default_factory=list)
    """Parts of a layer whose inputs fine-grained offloading parks."""

    min_offloaded_tensor_size: NonNegativeInt = 1024 * 1024
    """Tensors with fewer elements stay on the device."""

    fine_grained_offloading_buffer_size_gib: Annotated[NonNegativeFloat, Since("0.21")] = 0.0
    """Offload into one pinned buffer of this size on each rank. 0 allocates as needed."""

    delay_offload_until_cuda_graph: Annotated[bool, Since("0.19")] = False
    """Issue the copies after a CUDA graph's launch, when the host has time to spare."""

    delta_offload_bytes_across_pp_ranks: Annotated[NonNegativeInt, Since("0.19")] = 0
    """Each pipeline rank parks this many bytes fewer than the one before it."""

    activation_offload_fraction: Annotated[Fraction, Since("0.19")] = 1.0
    """Share of the candidates that is really parked."""

    fine_grained_offloading_max_inflight_offloads: Annotated[
        NonNegativeInt | None, Since("0.18")
    ] = None
    """Unfinished copies allowed for each kind of module before the main stream waits. Unset never
    waits."""

    moe_paged_stash: Annotated[bool, Since("0.18")] = False
    """Keep the experts' saved activations in a pool of pages, instead of buffers sized for the
    worst case."""

    moe_paged_stash_page_size: Annotated[PositiveInt, Since("0.18")] = 64
    """Tokens that fit in one page."""

    moe_paged_stash_buffer_size_factor_cuda: Annotated[float, Since("0.18")] = 1.10
    """Size of the device pool as a multiple of average use or, if negative, of peak use."""

    moe_paged_stash_buffer_size_factor_cpu: Annotated[float, Since("0.18")] = 0.0
    """Size of an overflow pool on the host, measured the same way; 0 has none."""
