"""The configs for which Megatron runs its own experts' forward, although ours is registered.

The conditions read Megatron's own config as well as ours, so that `register_megatron` and
`explain` cannot disagree.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from moeconf.config.versions import Minor, Span
from moeconf.model import fp8


class Obstacle(NamedTuple):
    field: str
    """It stands in the way if it is set, and `when` holds. A release may lack it."""
    lack: str
    when: Callable[[Any], object] = lambda c: True
    releases: Span = Span()


def _activation_name(c: Any) -> object:
    return getattr(c.activation_func, "__name__", c.activation_func)


def _fuses(c: Any, function: str) -> bool:
    """Whether Megatron runs this gated activation as one kernel."""
    return bool(
        c.bias_activation_fusion and c.gated_linear_unit and _activation_name(c) == function
    )


def _op_fuser_differs(c: Any) -> bool:
    """It has a `backward_dw` of its own, and gives quick GeGLU and the offset its own values."""
    overlaps = getattr(c, "overlap_dispatch_backward_with_experts_wgrad", False)
    delays = c.delay_wgrad_compute or overlaps
    return bool(delays or c.glu_linear_offset or _activation_name(c) == "quick_gelu")


def _is_sequential(c: Any) -> bool:
    return not c.moe_grouped_gemm or c.transformer_impl == "local"


OBSTACLES = (
    *(Obstacle("fp8", limit.lack, limit.when) for limit in fp8.LIMITS),
    Obstacle("fp4", "FP4"),
    Obstacle("use_kitchen", "quantization recipes"),
    Obstacle("quant_recipe", "quantization recipes"),
    Obstacle("activation_func_fp8_input_store", "activations stored in FP8"),
    Obstacle(
        "moe_dispatch_fwd_dtype", "quantized rows", lambda c: c.moe_dispatch_fwd_dtype != "bf16"
    ),
    Obstacle(
        "moe_combine_bwd_dtype", "quantized rows", lambda c: c.moe_combine_bwd_dtype != "bf16"
    ),
    Obstacle("moe_training_matches_inference", "the kernels of generation"),
    Obstacle(
        "transformer_impl",
        "the kernels of generation",
        lambda c: c.transformer_impl == "inference_optimized",
    ),
    Obstacle("batch_invariant_mode", "batch-invariant kernels"),
    Obstacle("moe_ep_invariant_combine", "results whose bits do not depend on EP"),
    Obstacle("moe_megakernel_backend", "a megakernel"),
    Obstacle("moe_virtual_expert_load_balance", "virtual experts"),
    Obstacle("moe_use_legacy_grouped_gemm", "the legacy experts' parameters"),
    Obstacle("moe_single_grouped_weight", "one parameter for all experts"),
    Obstacle("moe_single_grouped_bias", "one parameter for all experts"),
    Obstacle(
        "moe_mlp_glu_interleave_size",
        "weights interleaved in blocks",
        lambda c: c.gated_linear_unit,
    ),
    Obstacle(
        "expert_gtp_weight_remat_size",
        "weights sharded beyond EP and ETP",
        lambda c: c.expert_gtp_weight_remat_size > 1,
    ),
    Obstacle("moe_paged_stash", "the paged stash"),
    Obstacle("moe_ncclep_zero_copy", "output into the dispatcher's buffers"),
    Obstacle(
        "fine_grained_activation_offloading",
        "offloading of their activations",
        lambda c: {"expert_fc1", "moe_act", "fused_group_mlp"} & set(c.offload_modules or ()),
    ),
    Obstacle(
        "use_transformer_engine_op_fuser",
        "the op fuser's delayed weight gradients, and its own offset and clamp",
        _op_fuser_differs,
    ),
    Obstacle(
        "activation_func_clamp_value",
        "a match for this release's fused SwiGLU, which ignores the clamp",
        lambda c: _fuses(c, "silu"),
        Span(until="0.19"),
    ),
    Obstacle(
        "activation_func_clamp_value",
        "a match for the sequential experts' fused quick GeGLU, which clamps before the bias",
        lambda c: _fuses(c, "quick_gelu") and c.add_bias_linear and _is_sequential(c),
    ),
)


def why_not_our_experts(config: Any, minor: Minor) -> str | None:
    """The first setting that the fused experts cannot follow exactly, with what they lack."""
    for field, lack, when, releases in OBSTACLES:
        if minor in releases and getattr(config, field, None) and when(config):
            return f"{field} is set, and the fused experts lack {lack}"
    return None


def why_not_with_adapters(config: Any) -> str | None:
    """The first setting under which experts that have LoRA keep their own forward pass."""
    causes = {
        "in FP8": config.fp8,
        "under expert tensor parallelism": config.expert_tensor_parallel_size != 1,
        "on sequential experts": _is_sequential(config),
        "under the op fuser": getattr(config, "use_transformer_engine_op_fuser", False),
        # Megatron's own config lacks it, so there the adapters themselves are asked.
        "with lora_dropout above 0": getattr(config, "lora_dropout", None),
    }
    for cause, applies in causes.items():
        if applies:
            return f"the fused experts take no adapters {cause}"
    return None
