"""Mixed precision, FP8, FP4 and muP."""

from moeconf.config.derive.initialization import mup_softmax_scale
from moeconf.config.subject import Subject
from moeconf.rules.declare import (
    Problem,
    Problems,
    megatron_error,
    megatron_warning,
    schema_error,
)
from moeconf.rules.megatron.examples import (
    GROUPED,
    MXFP8,
    PP2,
    Settings,
    with_engine,
)
from moeconf.rules.megatron.findings import (
    SET,
    clash,
    needs,
    needs_packages,
)

_ENGINE_LOSS: Settings = {"cross_entropy_loss_fusion": True, "cross_entropy_fusion_impl": "te"}
_BF16_ENDS: Settings = {"fp8": "hybrid", "first_last_layers_bf16": True}


@megatron_error(
    "NUM001",
    hint="Keep bf16, or fp16 on GPUs before Ampere.",
    bad={"fp16": True, "bf16": True},
    good={"fp16": False},
)
def one_half_precision(c: Subject) -> Problems:
    """A model trains in one 16-bit format."""
    if c.fp16 and c.bf16:
        yield clash(c, "fp16", "bf16")


@megatron_error(
    "NUM002",
    hint="Unset fp8 or fp4.",
    bad={"fp8": "e4m3", "fp4": "e2m1"},
    good={"fp4": None},
)
def one_quantized_format(c: Subject) -> Problems:
    """All quantized GEMMs of a model follow one recipe, in FP8 or in FP4."""
    if c.fp4 and c.fp8:
        yield clash(c, "fp4", "fp8")


@megatron_error(
    "NUM003",
    hint="Set fp8 or fp4 to match, or keep the weights unquantized.",
    bad={"fp8_param": True},
    good={"fp8": "hybrid"},
)
def quantized_weights_need_quantized_gemms(c: Subject) -> Problems:
    """Weights stored in FP8 or FP4 can only be multiplied in that format."""
    if c.fp8_param:
        yield from needs(c, "fp8_param", fp8=SET)
    if c.fp4_param:
        yield from needs(c, "fp4_param", fp4=SET)


@megatron_error(
    "NUM004",
    hint="Name the function by its dotted path, or pick a built-in recipe.",
    bad={"fp8": "hybrid", "fp8_recipe": "custom"},
    good={"fp8_quantizer_factory": "my_package.make_quantizer"},
)
def custom_recipe_needs_a_factory(c: Subject) -> Problems:
    """A custom recipe is nothing but the function that makes its quantizers."""
    if c.fp8 and c.fp8_recipe == "custom" and not c.fp8_quantizer_factory:
        yield "fp8_recipe is custom, but fp8_quantizer_factory is not set"
    if c.fp4 and c.fp4_recipe == "custom" and not c.fp4_quantizer_factory:
        yield "fp4_recipe is custom, but fp4_quantizer_factory is not set"


@megatron_error(
    "NUM005",
    hint="Turn on FP8 with fp8_recipe: mxfp8, or set fp8_output_proj: false.",
    bad={"fp8": "hybrid", "fp8_output_proj": True},
    good={"fp8_output_proj": False},
    since="0.18",
    until="0.20",
)
def fp8_output_layer_is_mxfp8(c: Subject) -> Problems:
    """The vocabulary projection has an FP8 form for the mxfp8 recipe alone."""
    if c.fp8_output_proj:
        if c.fp8 is None:
            yield from needs(c, "fp8_output_proj", fp8=SET, fp8_recipe="mxfp8")
        else:
            yield from needs(c, "fp8_output_proj", fp8_recipe="mxfp8")


@megatron_error(
    "NUM011",
    hint="Turn on fp4, or FP8 with fp8_recipe: mxfp8; or set fp8_output_proj: false.",
    bad={"fp8": "hybrid", "fp8_output_proj": True},
    good={"fp8_output_proj": False},
    since="0.21",
)
def fp8_output_layer_is_mxfp8_or_beside_fp4(c: Subject) -> Problems:
    """The vocabulary projection has an FP8 form in MXFP8 and FP4 models alone."""
    if c.fp8_output_proj and not c.fp4:
        yield from needs(c, "fp8_output_proj", fp8=SET, fp8_recipe="mxfp8")


@megatron_error(
    "NUM006",
    hint="Pick another fp8_recipe, such as tensorwise, or set first_last_layers_bf16: false.",
    bad=_BF16_ENDS,
    fix={"fp8_recipe": "tensorwise"},
)
def delayed_scaling_covers_all_layers(c: Subject) -> Problems:
    """Delayed scaling, the default recipe, opens one FP8 context around the whole stack, so no
    layer can be exempt."""
    if c.first_last_layers_bf16 and c.fp8 and c.fp8_recipe == "delayed":
        yield "first_last_layers_bf16 cannot be combined with fp8_recipe=delayed"


@megatron_error(
    "NUM007",
    hint="Exempt at most num_layers // pipeline_model_parallel_size layers at each end.",
    bad=PP2 | _BF16_ENDS | {"fp8_recipe": "tensorwise", "num_layers_at_end_in_bf16": 5},
    good={"num_layers_at_end_in_bf16": 4},
)
def bf16_layers_fit_in_a_stage(c: Subject) -> Problems:
    """The layers kept in bfloat16 at either end must all lie on the first or the last pipeline
    stage."""
    if c.first_last_layers_bf16 and c.fp8:
        most = c.num_layers // c.pipeline_model_parallel_size
        for name in ("num_layers_at_start_in_bf16", "num_layers_at_end_in_bf16"):
            if getattr(c, name) > most:
                yield Problem(
                    f"{name} is {getattr(c, name)}, but a pipeline stage has {most} layers",
                    (name, "num_layers", "pipeline_model_parallel_size", "first_last_layers_bf16"),
                    fixes=[{name: most}],
                )


@megatron_error(
    "NUM008",
    hint="Install a later Transformer Engine, or unset fp8.",
    bad=GROUPED | {"fp8": "hybrid"},
    good={"moe_grouped_gemm": False},
    env=with_engine("1.10"),
)
def fp8_experts_need_recent_engine(c: Subject) -> Problems:
    """Transformer Engine copes with an FP8 expert that gets no tokens from 1.7, and has grouped FP8
    GEMMs from 1.11."""
    if c.fp8 and c.num_moe_experts is not None:
        if c.moe_grouped_gemm:
            yield from needs_packages(c, "fp8", "moe_grouped_gemm", transformer_engine="1.11")
        else:
            yield from needs_packages(c, "fp8", "num_moe_experts", transformer_engine="1.7")


@megatron_warning(
    "NUM009",
    hint="Leave the init methods unset, or scale them with the width yourself.",
    bad={"use_mup": True, "init_method": {"std": 0.01}},
    good={"init_method": None},
)
def own_init_defeats_mup(c: Subject) -> Problems:
    """muP carries settings across widths by narrowing the initial weights, and leaves an init
    method of your own as it is."""
    if c.use_mup and (own := list(filter(c.changed, ("init_method", "output_layer_init_method")))):
        yield Problem(f"use_mup does not scale the given {' and '.join(own)}", (*own, "use_mup"))


@schema_error(
    "NUM010",
    hint="Set mup_attn_scale_power to 1, or to 0.5 for the usual scaling.",
    bad={"use_mup": True, "mup_attn_scale_power": 1000},
    fix={"mup_attn_scale_power": 1.0},
)
def mup_attention_scale_is_a_number(c: Subject) -> Problems:
    """muP divides attention logits by the head width raised to a power, which must stay within the
    range of a float."""
    if c.use_mup and c.given.softmax_scale is None and mup_softmax_scale(c) == 0:
        yield f"mup_attn_scale_power={c.mup_attn_scale_power} makes the attention scale 0"


@megatron_error(
    "NUM012",
    hint="Give the fields named the values shown.",
    bad=MXFP8 | _ENGINE_LOSS | {"cross_entropy_mxfp8_grad": True},
    good={"fp8_output_proj": True},
    since="0.21",
)
def mxfp8_loss_gradient_goes_to_the_output_layer(c: Subject) -> Problems:
    """Transformer Engine's fused loss hands its MXFP8 gradient straight to an FP8 vocabulary
    projection, so muP cannot scale the logits between them."""
    if c.cross_entropy_mxfp8_grad:
        yield from needs(
            c, "cross_entropy_mxfp8_grad", fp8_output_proj=True, **_ENGINE_LOSS, use_mup=False
        )


@megatron_warning(
    "NUM013",
    hint="Set cross_entropy_fusion_impl: native.",
    bad=_ENGINE_LOSS,
    fix={"cross_entropy_fusion_impl": "native"},
    scope="parallel",
    since="0.18",
    until="0.19",
)
def engine_loss_is_unstable(c: Subject) -> Problems:
    """Training with Transformer Engine's fused cross entropy is known to go unstable."""
    if c.cross_entropy_loss_fusion and c.cross_entropy_fusion_impl == "te":
        yield "the fused cross entropy of cross_entropy_fusion_impl=te can destabilize training"


@megatron_error(
    "NUM014",
    hint="Set calculate_per_token_loss: true.",
    bad={"mtp_num_layers": 1, "mtp_normalize_loss_by_main_tokens": True},
    good={"calculate_per_token_loss": True},
    since="0.21",
)
def mtp_normalization_counts_tokens(c: Subject) -> Problems:
    """The MTP loss can be divided by the main loss's tokens only where those are counted."""
    if c.mtp_normalize_loss_by_main_tokens:
        yield from needs(c, "mtp_normalize_loss_by_main_tokens", calculate_per_token_loss=True)
