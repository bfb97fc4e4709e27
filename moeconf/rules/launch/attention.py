"""What attention and its variants refuse when they are built or first run."""

from moeconf.config.subject import Subject
from moeconf.model.layers import (
    LINEAR_ATTENTION,
    is_plain_stack,
    linear_attention_layers,
)
from moeconf.model.own_layers import is_replaced
from moeconf.rules.declare import Problem, Problems, launch_error, launch_warning, stack_error
from moeconf.rules.edits import TP, dividing
from moeconf.rules.launch.examples import DSA, GDN, MLA, TENSOR_PARALLEL

VARIANT = "experimental_attention_variant"
_INDEXER_SIZES = ("dsa_indexer_n_heads", "dsa_indexer_head_dim", "dsa_indexer_topk")


def _has_stock_layers(c: Subject) -> bool:
    return is_plain_stack(c) and not is_replaced(c, "attention")


@launch_error(
    "ATT505",
    hint="Set qk_l2_norm: false; qk_layernorm normalises the latents.",
    bad={**MLA, "qk_l2_norm": True},
    fix={"qk_l2_norm": False},
    scope="mla",
)
def latent_attention_has_no_l2_norm(c: Subject) -> Problems:
    """No layer spec combines multi-latent attention with L2-normalised queries and keys."""
    if c.qk_l2_norm and c.multi_latent_attention and not is_replaced(c, "attention"):
        yield "qk_l2_norm cannot be used with multi_latent_attention"


@stack_error(
    "ATT506",
    hint="Set mla_down_proj_fusion: false.",
    bad={**MLA, "mla_down_proj_fusion": True, "q_lora_rank": None},
    fix={"mla_down_proj_fusion": False},
    scope="mla",
)
def fused_down_projection_needs_query_latent(c: Subject) -> Problems:
    """The fusion joins the down projections of queries and keys, so both must exist."""
    if not (c.mla_down_proj_fusion and c.q_lora_rank is None and c.multi_latent_attention):
        return
    if c.transformer_impl == "transformer_engine" and not c.experimental_attention_variant:
        message = "mla_down_proj_fusion is on, but q_lora_rank is null"
        yield Problem(message, ("mla_down_proj_fusion", "q_lora_rank"))


@stack_error(
    "ATT507",
    hint="Unset num_query_groups.",
    bad={**MLA, "num_query_groups": 4},
    fix={"num_query_groups": None},
    scope="mla",
)
def latent_attention_has_no_groups(c: Subject) -> Problems:
    """Multi-latent attention expands its latent into a key and a value for every head. The
    attention kernel, told to expect fewer, stops on the first forward pass."""
    groups, heads = c.num_query_groups, c.num_attention_heads
    if groups == heads or heads % groups or not c.multi_latent_attention:
        return
    if c.experimental_attention_variant not in ("dsa", "dsv4_hybrid") and is_plain_stack(c):
        message = f"multi-latent attention has {heads} KV heads, but num_query_groups is {groups}"
        yield Problem(message, ("num_query_groups", "multi_latent_attention"))


def _missing_for_sparse_attention(c: Subject) -> Problem | None:
    needed = ["multi_latent_attention", *_INDEXER_SIZES]
    if missing := [field for field in needed if not getattr(c, field)]:
        return Problem(f"dsa attention needs {', '.join(missing)}", (*missing, VARIANT))
    return None


@launch_error(
    "ATT508",
    hint="Supply what sparse attention needs, or unset experimental_attention_variant.",
    bad={**MLA, VARIANT: "dsa"},
    good=DSA,
    since="0.19",
)
def sparse_attention_is_incomplete(c: Subject) -> Problems:
    """DSA is multi-latent attention with an indexer, whose sizes have no defaults. Under TP it
    also depends on sequence parallelism."""
    if c.experimental_attention_variant != "dsa" or c.dsa_indexer_mode == "simplified":
        return
    if problem := _missing_for_sparse_attention(c):
        yield problem
    elif c.tensor_model_parallel_size > 1 and not c.sequence_parallel and not c.num_moe_experts:
        yield Problem(  # with experts, MOE505 asks for the same
            "dsa attention needs sequence_parallel under TP",
            ("sequence_parallel", TP, VARIANT),
            fixes=[{"sequence_parallel": True}],
        )


def _activation_that_linear_attention_lacks(c: Subject) -> str | None:
    if c.experimental_attention_variant not in LINEAR_ATTENTION or c.deterministic_mode:
        return None
    activation = c.activation_func
    if not isinstance(activation, str) or activation == "silu" or c.gdn_pre_gated_delta_rule_fusion:
        return None
    return activation if is_plain_stack(c) and linear_attention_layers(c) else None


@stack_error(
    "ATT509",
    hint="Set activation_func: silu.",
    bad={**GDN, "activation_func": "gelu"},
    fix={"activation_func": "silu"},
    since="0.18",
)
def linear_attention_needs_silu(c: Subject) -> Problems:
    """A gated delta net applies the model's activation inside its convolution kernel, which knows
    only silu. Deterministic mode does without that kernel."""
    if activation := _activation_that_linear_attention_lacks(c):
        message = f"linear attention needs silu, but activation_func is {activation}"
        yield Problem(message, ("activation_func", VARIANT))


@launch_warning(
    "ATT510",
    hint="Set activation_func: silu.",
    bad={**GDN, VARIANT: "gated_delta_net", "activation_func": "gelu"},
    fix={"activation_func": "silu"},
    until="0.17",
)
def linear_attention_may_need_silu(c: Subject) -> Problems:
    """A gated delta net runs its convolution with causal-conv1d wherever that is installed, and
    the kernel knows only silu. Elsewhere it falls back on torch, which takes any activation."""
    if activation := _activation_that_linear_attention_lacks(c):
        message = f"linear attention fails with {activation} if the target has causal-conv1d"
        yield Problem(message, ("activation_func", VARIANT))


@launch_error(
    "ATT511",
    hint="Keep tensor_model_parallel_size at or below num_query_groups.",
    bad={**TENSOR_PARALLEL, "num_query_groups": 2, "attention_output_gate": True},
    good={TP: 2},
    until="0.16",
)
def output_gate_is_not_split(c: Subject) -> Problems:
    """With fewer KV groups than TP ranks, each rank keeps a slice of its group's queries but all
    of the group's gate. The shapes clash on the first forward pass."""
    if not c.attention_output_gate or c.multi_latent_attention or not _has_stock_layers(c):
        return
    groups, ranks = c.num_query_groups, c.tensor_model_parallel_size
    if groups < ranks and len(linear_attention_layers(c)) < c.num_layers:
        yield Problem(
            f"gated attention needs a KV group for each rank, but TP {ranks} shares {groups}",
            (TP, "num_query_groups", "attention_output_gate"),
            fixes=dividing(c, TP, groups),
        )


@stack_error(
    "ATT512",
    hint="Set mla_down_proj_fusion: false.",
    bad={**MLA, **TENSOR_PARALLEL, "mla_down_proj_fusion": True},
    fix={"mla_down_proj_fusion": False},
    scope="mla",
    since="0.17",
    until="0.18",
)
def fused_down_projection_cannot_be_split(c: Subject) -> Problems:
    """TP gives each rank a slice of the fused down projection, but the layer cuts the result into
    queries and keys as if it were whole."""
    ranks = c.tensor_model_parallel_size
    if ranks == 1 or not c.mla_down_proj_fusion or not c.multi_latent_attention:
        return
    engine = c.transformer_impl == "transformer_engine"
    if engine and is_plain_stack(c) and not c.experimental_attention_variant:
        message = f"mla_down_proj_fusion cannot be used with TP {ranks}"
        yield Problem(message, ("mla_down_proj_fusion", TP))


@launch_error(
    "ATT513",
    hint="Use Megatron 0.18 or later, or set custom_layer_spec if your trainer has its own.",
    bad={**MLA, **DSA},
    good={VARIANT: None},
    until="0.17",
)
def sparse_attention_has_no_layer_spec(c: Subject) -> Problems:
    """The config takes dsa and the modules are there, but the function that assembles a model
    from them knows no variant except gated_delta_net."""
    if c.experimental_attention_variant == "dsa" and _has_stock_layers(c):
        yield Problem("Megatron's layer specs cannot build dsa attention", (VARIANT,))


@launch_error(
    "ATT514",
    hint="Supply what sparse attention needs, or unset experimental_attention_variant.",
    bad={**MLA, VARIANT: "dsa"},
    good=DSA,
    since="0.18",
    until="0.18",
)
def sparse_attention_lacks_its_sizes(c: Subject) -> Problems:
    """DSA is multi-latent attention with an indexer, whose sizes have no defaults. This is ATT508
    before DSA came to depend on sequence parallelism."""
    if c.experimental_attention_variant == "dsa" and (problem := _missing_for_sparse_attention(c)):
        yield problem


@launch_error(
    "ATT515",
    hint="Build a hybrid model (is_hybrid_model) from one of the dsa stack specs.",
    bad={
        VARIANT: "dsa",
        "dsa_indexer_mode": "simplified",
        "dsa_indexer_topk": 64,
        "dsa_indexer_loss_coeff": 0.01,
        "num_query_groups": 1,
        "add_bias_linear": False,
    },
    good={"is_hybrid_model": True},
)
def simplified_indexer_needs_a_hybrid_model(c: Subject) -> Problems:
    """The simplified indexer is for grouped-query attention, and a GPT model builds DSA only on
    multi-latent attention."""
    simplified = c.dsa_indexer_mode == "simplified" and c.experimental_attention_variant == "dsa"
    if simplified and not c.is_hybrid_model:
        message = "a GPT model cannot use dsa_indexer_mode: simplified"
        yield Problem(message, ("dsa_indexer_mode", "is_hybrid_model"))
