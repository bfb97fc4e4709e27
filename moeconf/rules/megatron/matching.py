"""Giving the same bits under another parallel layout, or in training and inference."""

from moeconf.config.subject import Subject
from moeconf.rules.declare import (
    Problem,
    Problems,
    megatron_error,
)
from moeconf.rules.edits import EP, changes, dividing
from moeconf.rules.megatron.balancing import balances_by
from moeconf.rules.megatron.examples import (
    EP2,
    FLASHINFER,
    INVARIANT,
    MXFP8,
    NO_RECOMPUTE,
    Settings,
    selective,
)
from moeconf.rules.megatron.findings import (
    SET,
    clash,
    needs,
)

_MATCHING = "moe_training_matches_inference"
_MATCHED = (
    INVARIANT
    | FLASHINFER
    | MXFP8
    | selective("moe")
    | {"fp8_param": True, "activation_func": "squared_relu", _MATCHING: True}
)

_PEER = "batch_invariant_peer_tp_size"


@megatron_error(
    "INV017",
    hint="Give the fields named the values shown.",
    bad={_PEER: 2},
    good=INVARIANT,
    since="0.21",
)
def peer_layout_is_matched_in_plain_layers(c: Subject) -> Problems:
    """To give the bits of another TP size, each rank sums in the shards of both. That needs batch
    invariance and the native loss and, where shards are cut further, plain unquantized layers."""
    if (peer := c.batch_invariant_peer_tp_size) is not None:
        required: Settings = {"batch_invariant_mode": True}
        if c.cross_entropy_loss_fusion and c.cross_entropy_fusion_impl == "te":
            required["cross_entropy_fusion_impl"] = "native"
        if c.tensor_model_parallel_size % peer:
            required |= dict.fromkeys(("fp8", "fp4", "quant_recipe"))
            required |= dict.fromkeys(
                ("delay_wgrad_compute", "tp_comm_overlap", "moe_shared_expert_overlap"), False
            )
        yield from needs(c, _PEER, **required)


@megatron_error(
    "INV018",
    hint="Use batch_invariant_mode and a power of two for EP, or turn the setting off.",
    bad=EP2 | {"moe_ep_invariant_combine": True},
    good=INVARIANT,
    fix={"moe_ep_invariant_combine": False},
    since="0.21",
)
def invariant_combine_is_a_binary_tree(c: Subject) -> Problems:
    """Experts are summed in a fixed binary tree of at most 1,024 leaves, of which each rank must
    hold a whole branch. FlashInfer sums in its own order."""
    if c.moe_ep_invariant_combine:
        combine, required = "moe_ep_invariant_combine", {}
        if c.transformer_impl == "inference_optimized":
            required["inference_grouped_gemm_backend"] = ("vllm", "torch")
        yield from needs(c, combine, batch_invariant_mode=True, **required)
        if experts := c.num_moe_experts:
            leaves, ep = experts & -experts, c.expert_model_parallel_size
            if leaves % ep or leaves > 1024:
                yield Problem(
                    f"{combine} sums {experts} experts in {leaves} blocks, which must be at most "
                    f"1024 and divide over expert_model_parallel_size={ep}",
                    ("expert_model_parallel_size", "num_moe_experts", combine),
                    fixes=dividing(c, EP, leaves),
                )


@megatron_error(
    "INV019",
    hint="Give the fields named the values shown.",
    bad=_MATCHED | {"moe_token_dispatcher_type": "allgather"},
    good={"moe_token_dispatcher_type": "alltoall"},
    since="0.21",
)
def matched_training_runs_flashinfer(c: Subject) -> Problems:
    """The forward pass runs FlashInfer's quantized inference experts, on whole experts and with the
    alltoall dispatcher's order of summing."""
    if c.moe_training_matches_inference:
        yield from needs(
            c,
            _MATCHING,
            transformer_impl="inference_optimized",
            inference_grouped_gemm_backend="flashinfer",
            **{} if c.inference_moe_nvfp4_recipe else {"fp8": SET, "fp8_recipe": "mxfp8"},
            expert_tensor_parallel_size=1,
            batch_invariant_mode=True,
            moe_token_dispatcher_type="alltoall",
            overlap_moe_expert_parallel_comm=False,
        )


@megatron_error(
    "INV020",
    hint="Use selective recompute with moe in recompute_modules, and no local graphs.",
    bad=_MATCHED | selective("mlp"),
    good=selective("moe"),
    since="0.21",
)
def matched_training_recomputes_the_layer(c: Subject) -> Problems:
    """The inference kernels save nothing, so gradients come from running the MoE layer again, which
    local graphs prevent."""
    if c.moe_training_matches_inference:
        modules = c.recompute_modules if c.recompute_granularity == "selective" else []
        if "moe" not in modules:
            yield Problem(
                f"{_MATCHING} needs selective recompute of moe",
                fixes=[changes(c, NO_RECOMPUTE | selective(*modules, "moe"))],
            )
        if c.given.cuda_graph_impl == "local":
            yield clash(c, "cuda_graph_impl", _MATCHING)


@megatron_error(
    "INV021",
    hint="Give the fields named the values shown.",
    bad=_MATCHED | {"moe_input_jitter_eps": 0.01},
    good={"moe_input_jitter_eps": None},
    since="0.21",
)
def matched_training_routes_as_inference_does(c: Subject) -> Problems:
    """Inference takes the plain top-k, so nothing may change the choice of experts in training
    alone."""
    if c.moe_training_matches_inference:
        yield from needs(
            c,
            _MATCHING,
            moe_input_jitter_eps=None,
            moe_router_force_load_balancing=False,
            moe_router_force_biased=None,
        )
        if balances_by(c, "sinkhorn", "quantile_balancing"):
            yield clash(c, _MATCHING, "moe_router_load_balancing_type")
