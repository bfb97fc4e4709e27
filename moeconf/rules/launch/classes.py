"""What only one of Megatron's model classes, GPTModel or HybridModel, can build."""

from moeconf.config.subject import Subject
from moeconf.model.layers import is_whole_job
from moeconf.model.own_layers import is_replaced
from moeconf.rules.declare import Problem, Problems, launch_error, launch_warning, stack_error
from moeconf.rules.edits import EP, changes
from moeconf.rules.launch.examples import BF16, FP8, MOE

HYBRID, EP_OVERLAP = "is_hybrid_model", "overlap_moe_expert_parallel_comm"


def _builds_stock_gpt(c: Subject) -> bool:
    return not (c.is_hybrid_model or is_replaced(c, "layers")) and is_whole_job(c)


@stack_error(
    "CLS501",
    hint="Build a hybrid model (is_hybrid_model), or set moe_num_hash_layers: 0.",
    bad={**MOE, "moe_num_hash_layers": 2, "hash_moe_vocab_size": 32000, "seq_length": 4096},
    good={HYBRID: True},
)
def hash_routing_needs_a_hybrid_model(c: Subject) -> Problems:
    """Hash routing reads the token ids, which only the hybrid model hands to its layers. The GPT
    model refuses it when it is built."""
    if c.moe_num_hash_layers and not c.is_hybrid_model and is_whole_job(c):
        off = {"moe_num_hash_layers": 0}
        yield Problem(
            "a GPT model cannot have hash-routed layers",
            ("moe_num_hash_layers", HYBRID),
            fixes=[off, {**off, "hash_moe_vocab_size": None}],
        )


@launch_error(
    "CLS502",
    hint="Build a hybrid model (is_hybrid_model), or unset mtp_hybrid_override_pattern.",
    bad={"mtp_num_layers": 1, "mtp_hybrid_override_pattern": "*-"},
    fix={"mtp_hybrid_override_pattern": None},
    since="0.20",
)
def mtp_pattern_needs_a_hybrid_model(c: Subject) -> Problems:
    """The MTP layers of a GPT model copy its last layer, and it refuses a pattern for them."""
    if c.mtp_hybrid_override_pattern is not None and not c.is_hybrid_model:
        yield "a GPT model cannot use mtp_hybrid_override_pattern"


@stack_error(
    "CLS503",
    hint="Build a hybrid model (is_hybrid_model), or set custom_layer_spec if you bring your own.",
    bad={"wide_residual": {"num_streams": 2}, "seq_length": 4096},
    fix={"wide_residual": None},
)
def wide_residual_needs_a_hybrid_model(c: Subject) -> Problems:
    """A wide residual needs layers that are written for it, and only the hybrid model's specs
    have them."""
    if c.wide_residual and _builds_stock_gpt(c):
        yield Problem(
            "a GPT model's layers do not support wide_residual", ("wide_residual", HYBRID)
        )


@launch_warning(
    "CLS504",
    hint="Use the other model class (is_hybrid_model), or remove the setting.",
    bad={HYBRID: True, "position_embedding_type": "mrope", "mrope_section": [8, 12, 12]},
    good={HYBRID: False},
)
def model_class_ignores_a_setting(c: Subject) -> Problems:
    """Only the hybrid model builds shortcut MoE blocks, and only the GPT model multimodal RoPE.
    The other class trains without them."""
    if not c.is_hybrid_model:
        if c.moe_shortcut_connection and is_whole_job(c):
            field = "moe_shortcut_connection"
            yield Problem(f"a GPT model ignores {field}", (field, HYBRID), fixes=[{field: False}])
    elif c.position_embedding_type == "mrope" and not is_replaced(c, "positions"):
        message = "a hybrid model has no mrope, and trains without position embeddings"
        yield Problem(message, ("position_embedding_type", HYBRID))


@launch_error(
    "CLS505",
    hint="Set overlap_moe_expert_parallel_comm: false, or drop the MTP layers.",
    bad={
        **MOE,
        **BF16,
        EP: 2,
        "moe_token_dispatcher_type": "alltoall",
        EP_OVERLAP: True,
        "mtp_num_layers": 1,
        HYBRID: True,
    },
    good={EP_OVERLAP: False},
    since="0.20",
)
def hybrid_mtp_cannot_overlap(c: Subject) -> Problems:
    """The schedule that overlaps expert communication cannot look inside a hybrid model's MTP
    layers, so the model refuses the pair when it is built."""
    if c.is_hybrid_model and c.overlap_moe_expert_parallel_comm and c.mtp_num_layers:
        yield Problem(
            f"a hybrid model with MTP layers cannot use {EP_OVERLAP}",
            (EP_OVERLAP, "mtp_num_layers", HYBRID),
            fixes=[changes(c, {EP_OVERLAP: False, "delay_wgrad_compute": False})],
        )


@launch_error(
    "CLS506",
    hint="Set cross_entropy_mxfp8_grad: false.",
    bad={
        **FP8,
        "fp8_recipe": "mxfp8",
        "fp8_output_proj": True,
        "cross_entropy_loss_fusion": True,
        "cross_entropy_fusion_impl": "te",
        "cross_entropy_mxfp8_grad": True,
        HYBRID: True,
    },
    fix={"cross_entropy_mxfp8_grad": False},
    since="0.21",
)
def quantized_loss_gradient_needs_a_gpt_model(c: Subject) -> Problems:
    """Only the GPT model has an MXFP8 output layer to take that gradient."""
    if c.cross_entropy_mxfp8_grad and c.is_hybrid_model:
        yield "a hybrid model cannot use cross_entropy_mxfp8_grad"


@launch_warning(
    "CLS507",
    hint="Build a hybrid model (is_hybrid_model), or set custom_layer_spec if you bring your own.",
    bad={"enable_mhc_connections": True, "seq_length": 4096},
    good={HYBRID: True},
)
def hyper_connections_need_their_own_layers(c: Subject) -> Problems:
    """Megatron has a layer for hyper-connections, but the GPT model's specs pick it only with an
    attention variant. The job fails unless its script puts that layer in the spec."""
    if not c.enable_mhc_connections or c.experimental_attention_variant:
        return
    if _builds_stock_gpt(c) and not c.mtp_num_layers:  # with those, MTP502 is an error
        message = "the GPT model's stock layers refuse enable_mhc_connections"
        yield Problem(message, ("enable_mhc_connections", HYBRID))
