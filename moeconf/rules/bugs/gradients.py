"""Bugs that give some weights a wrong gradient or a wrong update."""

from collections.abc import Iterator

from moeconf.config.subject import Subject
from moeconf.diagnostics import Edit
from moeconf.model.layers import has_experts, stages
from moeconf.model.own_layers import is_replaced
from moeconf.model.trainer_stack import OWN_MTP_RECOMPUTE, trains_all_weights, trains_experts
from moeconf.rules.bugs.declare import ENGINE_LAYERS, Evidence, known_bug, times
from moeconf.rules.declare import BY_LAYOUT, Problem, Problems
from moeconf.rules.edits import EP, ETP, PP, TP
from moeconf.rules.launch.examples import BF16, FP8, MOE, PIPELINE, SWIGLU
from moeconf.rules.launch.experts import has_grouped_experts

_GTP, _EXPERT_GTP = "gtp_weight_remat_size", "expert_gtp_weight_remat_size"
_SHARDS = "tensor_parallel_num_weight_shards"
_EXPERT_SHARDS = "expert_tensor_parallel_num_weight_shards"
_OP_FUSER = "use_transformer_engine_op_fuser"
_REUSE = "--reuse-grad-buf-for-mxfp8-param-ag"


def _other_expert_grids(c: Subject) -> Iterator[Edit]:
    """The first keeps each rank's share of the experts' weights."""
    if c.expert_tensor_parallel_size > 1:
        yield {EP: c.expert_tensor_parallel_size, ETP: 1}
    else:
        yield {EP: c.tensor_model_parallel_size}
    yield {ETP: c.tensor_model_parallel_size}


@known_bug(
    "BUG001",
    "use EP above 1, or an ETP that equals TP.",
    Evidence(
        ENGINE_LAYERS,
        {"0.16": 1551, "0.17": 1773, "0.18": 2030, "0.19": 982},
        "NVIDIA/Megatron-LM/pull/5916",
    ),
    bad={**MOE, ETP: 2},
    good={EP: 2, ETP: 1},
    until="0.18",
    tags=(BY_LAYOUT,),
    covers=("BUG101",),
)
def experts_are_reduced_over_the_dense_group(c: Subject) -> Problems:
    """At EP 1, the experts' gradients are reduced over the data-parallel group of the dense layers.
    With ETP above TP, that mixes different slices of an expert. With ETP below TP, each copy of an
    expert learns from only some tokens, and the copies drift apart."""
    tp, etp = c.tensor_model_parallel_size, c.expert_tensor_parallel_size
    if etp == tp or c.expert_model_parallel_size > 1 or not has_experts(c):
        return
    if not c.use_megatron_fsdp and trains_experts(c):  # FSDP knows the experts by their names
        yield Problem(
            f"with EP 1, and {ETP} {etp} beside TP {tp}, the experts' gradients are reduced over "
            "the wrong ranks",
            (ETP, EP, TP),
            fixes=_other_expert_grids(c),
        )


@known_bug(
    "BUG002",
    "train without pipeline stages, without MTP, or with Adam.",
    Evidence(
        "core/models/common/language_module/language_module.py",
        {"0.16": 183, "0.17": 191, "0.18": 211},
        "NVIDIA/Megatron-LM/issues/4641",
    ),
    bad={**PIPELINE, **BF16, "mtp_num_layers": 1, "optimizer": "muon"},
    good={PP: 1},
    until="0.17",
    tags=(BY_LAYOUT,),
)
def muon_steps_the_mtp_copy_of_the_embedding(c: Subject) -> Problems:
    """The stage with the MTP layers holds a copy of the embedding table, which is not marked as
    one. Muon updates that copy and Adam the original, so the two drift apart."""
    if c.optimizer not in ("muon", "dist_muon") or c.pipeline_model_parallel_size == 1:
        return
    if c.mtp_num_layers and trains_all_weights(c):
        yield Problem(
            "Muon updates the MTP stage's copy of the embedding, and Adam the first stage's",
            ("optimizer", "mtp_num_layers", PP),
        )


def _all_but_the_mtp_layers(c: Subject) -> Iterator[Edit]:
    deepest = max(len(chunk.layers) for chunks in stages(c) for chunk in chunks)
    yield {"recompute_method": "block", "recompute_num_layers": deepest}


@known_bug(
    "BUG003",
    "set recompute_method: block, which leaves the MTP layers out, or recompute selectively.",
    Evidence(
        "core/transformer/multi_token_prediction.py",
        {"0.16": 829, "0.17": 1054, "0.18": 1182},
        "NVIDIA/Megatron-LM/pull/4593",
    ),
    bad={**FP8, "mtp_num_layers": 1, "recompute_granularity": "full"}
    | {"recompute_method": "uniform", "recompute_num_layers": 1},
    good={"recompute_method": "block"},
    until="0.17",
)
def recomputed_mtp_layers_get_no_gradient(c: Subject) -> Problems:
    """In FP8, the inputs of a recomputed MTP layer are passed by keyword, where Transformer
    Engine's checkpoint does not track them. No gradient reaches the layer or passes through it."""
    if not (c.mtp_num_layers and c.fp8 and c.recompute_granularity == "full"):
        return
    is_patched = OWN_MTP_RECOMPUTE in c.views or is_replaced(c, "mtp")
    if c.recompute_method == "uniform" and not is_patched:
        yield Problem(
            "with fp8 and full recomputation, the MTP layers get no gradient",
            ("recompute_method", "recompute_granularity", "fp8", "mtp_num_layers"),
            fixes=_all_but_the_mtp_layers(c),
        )


@known_bug(
    "BUG004",
    "add --overlap-grad-reduce and --overlap-param-gather.",
    Evidence(
        "core/optimizer/distrib_optimizer.py",
        {"0.16": 2598, "0.17": 2667, "0.18": 3013},
        "NVIDIA/Megatron-LM/pull/4800",
    ),
    bad="--bf16 --fp8-format e4m3 --fp8-recipe mxfp8 --use-distributed-optimizer "
    f"--fp8-param-gather {_REUSE} --num-experts 8 --disable-bias-linear "
    "--expert-model-parallel-size 2",
    env={"device": "b200"},
    scope="flags",
    until="0.17",
)
def mxfp8_gather_wipes_the_experts(c: Subject) -> Problems:
    """Without overlap, the optimizer of the dense weights gathers all MXFP8 weights through the
    gradient buffer, and clears it, before the experts' optimizer has stepped."""
    if not c.views["flags"].reuse_grad_buf_for_mxfp8_param_ag or c.use_megatron_fsdp:
        return
    in_mxfp8 = c.fp8 and c.fp8_param and c.fp8_recipe == "mxfp8"
    has_two_optimizers = c.expert_model_parallel_size > 1 and has_experts(c)
    if in_mxfp8 and has_two_optimizers and not c.overlap_param_gather:
        yield Problem(
            f"with {_REUSE} and without overlap, each step damages the experts' weights",
            ("overlap_param_gather", "fp8_param"),
            fixes=[{"overlap_grad_reduce": True, "overlap_param_gather": True}],
        )


@known_bug(
    "BUG005",
    f"set {_OP_FUSER}: false.",
    Evidence(
        "core/transformer/moe/experts.py",
        {"0.18": 494, "0.19": 544},
        "NVIDIA/Megatron-LM/pull/5850",
    ),
    bad={**MOE, **SWIGLU, "add_bias_linear": True, "moe_grouped_gemm": True, _OP_FUSER: True},
    fix={_OP_FUSER: False},
    since="0.18",
    until="0.18",
)
def op_fuser_adds_the_whole_expert_bias(c: Subject) -> Problems:
    """The fused experts weigh their activations by the router's probability, and then add the
    second projection's bias without that weight."""
    if c.use_transformer_engine_op_fuser and c.add_bias_linear and has_grouped_experts(c):
        message = "the fused experts do not weigh their output's bias by the router's probability"
        yield Problem(message, (_OP_FUSER, "add_bias_linear"))


def _equal_weight_shards(c: Subject) -> Iterator[Edit]:
    yield {_EXPERT_SHARDS: c.gtp_weight_remat_size * c.expert_tensor_parallel_size}
    yield {_SHARDS: c.expert_gtp_weight_remat_size * c.tensor_model_parallel_size}


@known_bug(
    "BUG006",
    "use EP above 1, or as many weight shards for the experts as for the other layers.",
    Evidence(ENGINE_LAYERS, {"0.19": 982, "0.20": 1362}, "NVIDIA/Megatron-LM/pull/6080"),
    bad={**MOE, _SHARDS: 2},
    good={_EXPERT_SHARDS: 2},
    since="0.19",
    until="0.19",
    tags=(BY_LAYOUT,),
    covers=("BUG007",),
)
def sharded_experts_are_reduced_over_the_dense_group(c: Subject) -> Problems:
    """At EP 1 with ETP equal to TP, the experts' gradients are reduced over the group of the dense
    layers, although the two have different numbers of weight shards."""
    if c.gtp_weight_remat_size == c.expert_gtp_weight_remat_size or not has_experts(c):
        return
    is_like_dense = c.expert_tensor_parallel_size == c.tensor_model_parallel_size
    if c.expert_model_parallel_size == 1 and is_like_dense and trains_experts(c):
        yield Problem(
            "with EP 1, and other weight shards for the experts than for the rest, "
            "their gradients are reduced over the wrong ranks",
            (_SHARDS, _EXPERT_SHARDS, _GTP, _EXPERT_GTP, EP),
            fixes=_equal_weight_shards(c),
        )


@known_bug(
    "BUG007",
    "set calculate_per_token_loss: true, or give the experts as many weight shards.",
    Evidence(
        "core/distributed/distributed_data_parallel.py",
        {"0.19": 213, "0.20": 257},
        "NVIDIA/Megatron-LM/pull/7165",
    ),
    bad={**MOE, EP: 2, _SHARDS: 2},
    fix={"calculate_per_token_loss": True},
    since="0.19",
    until="0.19",
)
def weight_shards_scale_the_experts_gradients(c: Subject) -> Problems:
    """Gradients are divided by the size of a data-parallel group that GTP has shrunk. The experts
    make up for that only by their own number of weight shards."""
    dense, experts = c.gtp_weight_remat_size, c.expert_gtp_weight_remat_size
    if dense != experts and not c.calculate_per_token_loss and has_experts(c) and trains_experts(c):
        yield Problem(
            f"with GTP {dense}, and {experts} for the experts, their gradients are "
            + times(dense / experts),
            (_SHARDS, _EXPERT_SHARDS, _GTP, _EXPERT_GTP, "calculate_per_token_loss"),
        )
