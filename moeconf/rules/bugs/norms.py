"""Bugs in the gradient norm, which is logged and which decides how far gradients are clipped."""

from moeconf.config.subject import Subject
from moeconf.model.layers import has_experts
from moeconf.model.own_layers import is_replaced
from moeconf.model.trainer_stack import engine_marks_grouped_weights, trains_all_weights
from moeconf.rules.bugs.declare import ENGINE_LAYERS, Evidence, known_bug
from moeconf.rules.declare import ONLY_THE_NORM, Problem, Problems
from moeconf.rules.edits import EP, TP
from moeconf.rules.launch.examples import MLA, MOE, TENSOR_PARALLEL
from moeconf.rules.launch.experts import has_grouped_experts


@known_bug(
    "BUG101",
    "use TP 1, Transformer Engine 2.12, or the slower moe_grouped_gemm: false.",
    Evidence(
        ENGINE_LAYERS,
        {"0.16": 1459, "0.17": 1780, "0.18": 2037, "0.19": 120},
        "NVIDIA/Megatron-LM/pull/5916",
    ),
    bad={**MOE, **TENSOR_PARALLEL, EP: 2, "moe_grouped_gemm": True},
    fix={"moe_grouped_gemm": False},
    env={"versions": {"transformer_engine": "2.14"}},
    until="0.18",
    tags=(ONLY_THE_NORM,),
)
def norm_leaves_out_grouped_experts(c: Subject) -> Problems:
    """From 2.13 on, Transformer Engine does not mark grouped weights as sharded. Megatron then
    takes those on all but the first TP rank for copies, and does not count them. The norm is too
    small, so clipping does too little."""
    tp = c.tensor_model_parallel_size
    if tp == 1 or not has_grouped_experts(c) or c.moe_single_grouped_weight:
        return
    are_split = c.expert_model_parallel_size > 1 or c.expert_tensor_parallel_size > 1
    if are_split and trains_all_weights(c) and not engine_marks_grouped_weights(c):
        yield Problem(
            f"with TP {tp} and grouped GEMM, the gradient norm counts only 1/{tp} of the experts' "
            "weights, so clipping does too little",
            (TP, "moe_grouped_gemm"),
        )


@known_bug(
    "BUG102",
    "only TP 1 avoids it.",
    Evidence(ENGINE_LAYERS, {"0.16": 651, "0.17": 850}, "NVIDIA/Megatron-LM/pull/3213"),
    bad={**MLA, **TENSOR_PARALLEL},
    good={TP: 1, "sequence_parallel": False},
    until="0.16",
    tags=(ONLY_THE_NORM,),
)
def norm_counts_copied_projections(c: Subject) -> Problems:
    """Each TP rank holds a whole copy of latent attention's down projections, and of the
    projections around latent experts. They are marked as sharded, so every copy is counted. The
    norm is too large, so clipping does too much."""
    tp = c.tensor_model_parallel_size
    if tp == 1 or c.transformer_impl == "local":
        return
    if c.multi_latent_attention and not is_replaced(c, "attention"):
        field, copied = "multi_latent_attention", "latent attention's down projections"
    elif c.moe_latent_size and has_experts(c):
        field, copied = "moe_latent_size", "the projections around the latent experts"
    else:
        return
    if trains_all_weights(c):
        yield Problem(
            f"with TP {tp}, the gradient norm counts {copied} {tp} times, "
            "so clipping does too much",
            (TP, field),
        )


@known_bug(
    "BUG103",
    "set perform_initialization: true, which only slows the start.",
    Evidence(
        "core/tensor_parallel/layers.py",
        {"0.16": 266, "0.17": 268, "0.18": 277},
        "NVIDIA/Megatron-LM/pull/4084",
    ),
    bad={**TENSOR_PARALLEL, "perform_initialization": False},
    fix={"perform_initialization": True},
    until="0.17",
    tags=(ONLY_THE_NORM,),
)
def norm_leaves_out_uninitialized_shards(c: Subject) -> Problems:
    """Megatron's own layers, such as the embedding and the output layer, mark their weights as
    sharded only as they initialize them. Unmarked shards count only on the first TP rank."""
    tp = c.tensor_model_parallel_size
    if not c.perform_initialization and tp > 1 and trains_all_weights(c):
        yield Problem(
            f"with TP {tp} and no initialization, the gradient norm counts only 1/{tp} of the "
            "embedding and the output layer, so clipping does too little",
            ("perform_initialization", TP),
        )
