"""The MLP's activation, its clamps, and fused kernels."""

from moeconf.config.subject import Subject
from moeconf.rules.declare import (
    Problems,
    megatron_error,
)
from moeconf.rules.megatron.examples import (
    BF16,
    FUSED_EXPERTS,
    MOE,
    SWIGLU,
    Settings,
    with_engine,
)
from moeconf.rules.megatron.findings import (
    SET,
    clash,
    needs,
    needs_packages,
)

_FUSED: Settings = {"bias_activation_fusion": True}
_SOFT_CLAMP: Settings = {"activation_func_tanh_clamp_scale": 7.0}
_HARD_CLAMP = MOE | SWIGLU | {"activation_func_clamp_value": 7.0}


@megatron_error(
    "ACT001",
    hint="Set bias_activation_fusion: false.",
    bad=_FUSED | {"activation_func": "relu"},
    fix={"bias_activation_fusion": False},
)
def fused_activation_exists(c: Subject) -> Problems:
    """Kernels that fuse the bias and the activation exist for GELU with a bias, for gated GELU and
    quick GELU, and for SiLU."""
    if c.bias_activation_fusion:
        yield from needs(
            c, "bias_activation_fusion", activation_func=("gelu", "silu", "quick_gelu")
        )
        if c.activation_func == "quick_gelu":
            yield from needs(c, "bias_activation_fusion", "activation_func", gated_linear_unit=True)
        elif c.activation_func == "gelu" and not c.gated_linear_unit and not c.add_bias_linear:
            yield "bias_activation_fusion has no kernel for ungated gelu without add_bias_linear"


@megatron_error(
    "ACT002",
    hint="Set bias_activation_fusion: false.",
    bad=_FUSED | SWIGLU | {"glu_linear_offset": 1.0},
    good={"bias_activation_fusion": False},
)
def fused_offset_is_quick_gelu(c: Subject) -> Problems:
    """Of the fused gated kernels, only quick GELU's adds an offset to the linear half."""
    if (
        c.bias_activation_fusion
        and c.glu_linear_offset != 0
        and c.activation_func in ("gelu", "silu")
    ):
        yield from needs(
            c, "bias_activation_fusion", "glu_linear_offset", activation_func="quick_gelu"
        )


@megatron_error(
    "ACT003",
    hint="Keep bias_activation_fusion if the MLP has biases, and otherwise either.",
    bad=_FUSED | {"use_te_activation_func": True},
    good={"use_te_activation_func": False},
)
def one_activation_kernel(c: Subject) -> Problems:
    """The activation is computed by Megatron's fused kernel or by Transformer Engine's, not by
    both."""
    if c.use_te_activation_func and c.bias_activation_fusion:
        yield clash(c, "use_te_activation_func", "bias_activation_fusion")


@megatron_error(
    "ACT004",
    hint="Set use_te_activation_func: false.",
    bad={"use_te_activation_func": True, "activation_func": "squared_relu"},
    good={"use_te_activation_func": False},
)
def engine_activation_exists(c: Subject) -> Problems:
    """Megatron takes GELU, SiLU and ReLU from Transformer Engine, gated or not, and none of them
    with a soft clamp."""
    if c.use_te_activation_func:
        yield from needs(
            c,
            "use_te_activation_func",
            activation_func=("gelu", "silu", "relu"),
            activation_func_tanh_clamp_scale=None,
        )


@megatron_error(
    "ACT005",
    hint="Use activation_func: silu, or unset the soft clamp.",
    bad=_SOFT_CLAMP | {"gated_linear_unit": True},
    good={"activation_func": "silu"},
)
def gated_soft_clamp_is_silu(c: Subject) -> Problems:
    """A gated unit with a soft clamp is SiTU-GLU, which is defined as a change to SiLU's gate."""
    if c.activation_func_tanh_clamp_scale is not None and c.gated_linear_unit:
        yield from needs(
            c, "activation_func_tanh_clamp_scale", "gated_linear_unit", activation_func="silu"
        )


@megatron_error(
    "ACT006",
    hint="Set bias_activation_fusion: false.",
    bad=_SOFT_CLAMP | _FUSED,
    good={"bias_activation_fusion": False},
)
def fused_soft_clamp_is_swiglu(c: Subject) -> Problems:
    """Of the fused activation kernels, only SwiGLU's applies the soft clamp."""
    if (
        c.activation_func_tanh_clamp_scale is not None
        and c.bias_activation_fusion
        and not c.gated_linear_unit
    ):
        yield from needs(c, "bias_activation_fusion", "activation_func_tanh_clamp_scale", **SWIGLU)


@megatron_error(
    "ACT007",
    hint="Unset one of the two clamps.",
    bad=_HARD_CLAMP | _SOFT_CLAMP,
    good={"activation_func_clamp_value": None},
)
def one_clamp(c: Subject) -> Problems:
    """The activation's input is limited softly or hard, not both ways."""
    if c.activation_func_tanh_clamp_scale is not None and c.activation_func_clamp_value is not None:
        yield clash(c, "activation_func_clamp_value", "activation_func_tanh_clamp_scale")


@megatron_error(
    "ACT008",
    hint="Set activation_func_tanh_clamp_scale and gated_linear_unit, or unset the linear clamp.",
    bad=SWIGLU | {"activation_func_tanh_clamp_scale_linear": 5.0},
    good=_SOFT_CLAMP,
)
def linear_clamp_completes_situ(c: Subject) -> Problems:
    """The clamp on the linear half belongs to SiTU-GLU; alone it would leave the gate unbounded."""
    if c.activation_func_tanh_clamp_scale_linear is not None:
        yield from needs(
            c,
            "activation_func_tanh_clamp_scale_linear",
            activation_func_tanh_clamp_scale=SET,
            gated_linear_unit=True,
        )


@megatron_error(
    "ACT009",
    hint="Give the fields named the values shown, or unset activation_func_clamp_value.",
    bad=_HARD_CLAMP | {"use_te_activation_func": True},
    good={"use_te_activation_func": False},
    since="0.20",
)
def clamped_swiglu_is_plain_moe(c: Subject) -> Problems:
    """Clamped SwiGLU exists for MoE models only, in Megatron's own code and without an offset."""
    if (
        c.activation_func_clamp_value is not None
        and c.activation_func == "silu"
        and c.gated_linear_unit
    ):
        yield from needs(
            c,
            "activation_func_clamp_value",
            "activation_func",
            num_moe_experts=SET,
            glu_linear_offset=0.0,
            use_te_activation_func=False,
        )


@megatron_error(
    "ACT010",
    hint="Set activation_func_fp8_input_store: false.",
    bad={"activation_func_fp8_input_store": True},
    good={"activation_func_fp8_input_store": False},
)
def fp8_input_store_is_swiglu(c: Subject) -> Problems:
    """Only the SwiGLU kernel can keep its input in FP8."""
    if c.activation_func_fp8_input_store:
        yield from needs(c, "activation_func_fp8_input_store", **SWIGLU)


@megatron_error(
    "ACT011",
    hint="Set fused_residual_rmsnorm: false.",
    bad={"fused_residual_rmsnorm": True},
    good={"fused_residual_rmsnorm": False},
)
def fused_residual_norm_is_rms(c: Subject) -> Problems:
    """The kernel that adds the residual's gradient inside a norm is RMSNorm's."""
    if c.fused_residual_rmsnorm:
        yield from needs(c, "fused_residual_rmsnorm", normalization="RMSNorm")


@megatron_error(
    "ACT012",
    hint="Set fused_single_qkv_rope: false.",
    bad={"fused_single_qkv_rope": True, "attention_output_gate": True},
    good={"fused_single_qkv_rope": False},
)
def packed_rope_excludes_output_gate(c: Subject) -> Problems:
    """The output gate travels inside the QKV tensor, where the kernel that rotates it whole does
    not expect it."""
    if c.fused_single_qkv_rope and c.attention_output_gate:
        yield clash(c, "fused_single_qkv_rope", "attention_output_gate")


@megatron_error(
    "ACT013",
    hint="Install a later Transformer Engine, or set apply_rope_fusion: false.",
    bad={"apply_rope_fusion": True, "rotary_interleaved": True},
    good={"apply_rope_fusion": False},
    env=with_engine("2.2"),
)
def fused_rope_needs_engine(c: Subject) -> Problems:
    """Fused RoPE comes from Transformer Engine 1.4, and its interleaved form from 2.3."""
    if c.apply_rope_fusion and not c.multi_latent_attention:
        if c.rotary_interleaved:
            yield from needs_packages(
                c, "apply_rope_fusion", "rotary_interleaved", transformer_engine="2.3"
            )
        else:
            yield from needs_packages(c, "apply_rope_fusion", transformer_engine="1.4")


@megatron_error(
    "ACT014",
    hint="Install later versions, or unset symmetric_ar_type.",
    bad={"symmetric_ar_type": "two_shot"},
    good={"symmetric_ar_type": None},
    env={"versions": {"torch": "2.6"}},
)
def symmetric_all_reduce_needs_recent_stack(c: Subject) -> Problems:
    """All-reduces through symmetric memory arrived with torch 2.7 and Transformer Engine 2.3."""
    if c.symmetric_ar_type is not None:
        yield from needs_packages(
            c, "symmetric_ar_type", torch="2.7", transformer_engine="2.3", packaging="0"
        )


@megatron_error(
    "ACT015",
    hint="Set rmsnorm_impl: te for any other model.",
    bad={"rmsnorm_impl": "liger", "is_hybrid_model": True},
    good={"normalization": "RMSNorm"},
    since="0.21",
)
def liger_norm_is_plain_rms(c: Subject) -> Problems:
    """Liger's kernel replaces the plain RMSNorm of Transformer Engine's standard layers, without
    the fused residual."""
    if c.rmsnorm_impl == "liger":
        yield from needs(
            c,
            "rmsnorm_impl",
            normalization="RMSNorm",
            transformer_impl="transformer_engine",
            fused_residual_rmsnorm=False,
            use_kitchen=False,
            experimental_attention_variant=None,
        )


@megatron_error(
    "ACT016",
    hint="Use 16-bit parameters without weight sharding, or unset the interleave size.",
    bad=FUSED_EXPERTS | {"moe_mlp_glu_interleave_size": 32},
    good=BF16,
    since="0.21",
)
def interleaved_gates_are_whole_and_half_precision(c: Subject) -> Problems:
    """A weight whose gate and linear halves are interleaved is supported neither in float32 nor cut
    by weight sharding."""
    if c.gated_linear_unit:
        half = ("bfloat16", "float16")
        if c.moe_mlp_glu_interleave_size is not None:
            yield from needs(
                c, "moe_mlp_glu_interleave_size", params_dtype=half, expert_gtp_weight_remat_size=1
            )
        if (
            c.use_grouped_gemm_for_shared_expert
            and c.moe_shared_expert_glu_interleave_size is not None
        ):
            yield from needs(
                c,
                "moe_shared_expert_glu_interleave_size",
                params_dtype=half,
                gtp_weight_remat_size=1,
            )
