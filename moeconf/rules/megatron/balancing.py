"""Quantile balancing and virtual experts."""

from moeconf.config.plain import show
from moeconf.config.subject import Subject
from moeconf.rules.declare import (
    Problem,
    Problems,
    megatron_error,
)
from moeconf.rules.megatron.examples import (
    BF16,
    EP2,
    MOE,
    MXFP8,
    SWIGLU,
    Settings,
    graphs,
)
from moeconf.rules.megatron.findings import (
    captured,
    clash,
    multiple_of,
    needs,
)

_KIND = "moe_router_load_balancing_type"
_VIRTUAL = "moe_virtual_expert_load_balance"
_QUANTILE = MOE | {_KIND: "quantile_balancing"}
_GLOBAL = _QUANTILE | {"moe_router_quantile_balancing_estimation_scope": "global_batch"}
_VIRTUAL_NEEDS: Settings = {
    "moe_token_dispatcher_type": "flex",
    "moe_flex_dispatcher_backend": "hybridep",
    "moe_hybridep_routing_map_mode": "indices",
    "moe_router_dtype": "fp32",
    "moe_grouped_gemm": True,
    "moe_use_grouped_tensor": True,
    "gradient_accumulation_fusion": True,
    **BF16,
}
_VIRTUAL_EXCLUDES = [
    "add_bias_linear",
    "moe_single_grouped_weight",
    "moe_paged_stash",
    "moe_router_enable_expert_bias",
    "delay_wgrad_compute",
    "overlap_dispatch_backward_with_experts_wgrad",
    "overlap_moe_expert_parallel_comm",
    "moe_shared_expert_overlap",
    "moe_hybridep_pad_uneven_dispatch_inputs",
    "moe_token_dropping",
    "moe_apply_probs_on_input",
]
_VIRTUAL_EXPERTS = EP2 | SWIGLU | _VIRTUAL_NEEDS | {_VIRTUAL: True}


def balances_by(c: Subject, *kinds: str) -> bool:
    chosen = c.moe_router_load_balancing_type
    return any(kind in kinds for kind in (chosen if isinstance(chosen, list) else [chosen]))


@megatron_error(
    "RTR015",
    hint="Unset moe_expert_capacity_factor, or balance with a loss.",
    bad=_QUANTILE | {"moe_expert_capacity_factor": 1.0},
    good={"moe_expert_capacity_factor": None},
    since="0.21",
)
def dropping_suits_balancing(c: Subject) -> Problems:
    """Dropping tokens would undo the even assignment that Sinkhorn and quantile balancing compute.
    With Sinkhorn, Megatron refuses even a negative factor."""
    if c.given.moe_expert_capacity_factor is not None and (
        balances_by(c, "sinkhorn")
        or (c.moe_expert_capacity_factor is not None and balances_by(c, "quantile_balancing"))
    ):
        yield clash(c.given, "moe_expert_capacity_factor", _KIND)


@megatron_error(
    "RTR016",
    hint="Use quantile_balancing alone, with moe_aux_loss_coeff: 0.",
    bad=_QUANTILE | {"moe_aux_loss_coeff": 0.01},
    fix={"moe_aux_loss_coeff": 0.0},
    since="0.21",
)
def quantile_balancing_stands_alone(c: Subject) -> Problems:
    """Quantile balancing steers the router by a bias, in place of any balancing loss."""
    if balances_by(c, "quantile_balancing"):
        weights = c.moe_aux_loss_coeff
        if c.moe_router_load_balancing_type != "quantile_balancing":
            yield Problem(f"{_KIND} lists quantile_balancing beside other entries", (_KIND,))
        elif any(weights) if isinstance(weights, list) else weights:
            yield f"quantile_balancing needs moe_aux_loss_coeff to be 0 (it is {show(weights)})"


@megatron_error(
    "RTR017",
    hint="Set num_moe_experts above moe_router_topk.",
    bad=_QUANTILE | {"moe_router_topk": 8},
    good={"moe_router_topk": 2},
    spoils=("moe_router_topk",),
    since="0.21",
)
def quantile_needs_an_unchosen_expert(c: Subject) -> Problems:
    """The bias is worked out from the best expert that a token did not choose."""
    if c.moe_router_load_balancing_type == "quantile_balancing" and c.moe_router_topk >= (
        c.num_moe_experts or 0
    ):
        yield (
            f"quantile_balancing needs num_moe_experts above moe_router_topk={c.moe_router_topk} "
            f"(it is {show(c.num_moe_experts)})"
        )


@megatron_error(
    "RTR018",
    hint="Give the fields named the values shown.",
    bad=_GLOBAL,
    good={"moe_router_score_function": "sigmoid"},
    since="0.21",
)
def global_quantiles_need_plain_sigmoid_routing(c: Subject) -> Problems:
    """Over a global batch the bias is read from a histogram of sigmoid scores. Nothing else may
    move the bias, limit the choice or drop tokens."""
    scope = "moe_router_quantile_balancing_estimation_scope"
    if (
        c.moe_router_load_balancing_type == "quantile_balancing"
        and getattr(c, scope) == "global_batch"
    ):
        yield from needs(
            c,
            scope,
            moe_router_quantile_balancing_ema=0.0,
            moe_router_score_function="sigmoid",
            moe_router_pre_softmax=False,
            moe_router_enable_expert_bias=False,
            moe_enable_routing_replay=False,
        )
        # Megatron checks the groups before it migrates moe_router_topk_limited_devices.
        yield from needs(c.given, scope, moe_router_num_groups=None, moe_router_group_topk=None)
        if c.moe_expert_rank_capacity_factor is not None:
            yield from needs(c, "moe_expert_rank_capacity_factor", scope, moe_paged_stash=True)
        if c.moe_router_qb_num_bins < 2:
            yield clash(c, "moe_router_qb_num_bins", scope)


@megatron_error(
    "RTR019",
    hint="Give the fields named the values shown.",
    bad=_VIRTUAL_EXPERTS | {"gradient_accumulation_fusion": False},
    good={"gradient_accumulation_fusion": True},
    since="0.21",
)
def virtual_experts_run_on_hybridep(c: Subject) -> Problems:
    """Copies of busy experts are sent to idle ranks along one path: dropless HybridEP into whole
    grouped bfloat16 experts, with nothing overlapped or delayed."""
    if c.moe_virtual_expert_load_balance:
        yield from needs(
            c,
            _VIRTUAL,
            **_VIRTUAL_NEEDS,
            **dict.fromkeys(_VIRTUAL_EXCLUDES, False),
            **dict.fromkeys(("fp4", "moe_expert_rank_capacity_factor", "moe_megakernel_backend")),
            expert_tensor_parallel_size=1,
        )
        yield from needs(c.given, _VIRTUAL, moe_expert_capacity_factor=None)
        if c.fp8:
            yield from needs(c, _VIRTUAL, **MXFP8, fp8_param=True)
        if balances_by(c, "sinkhorn"):
            yield clash(c, _VIRTUAL, _KIND)
        if c.moe_flex_dispatcher_num_sms == 0:
            yield clash(c, "moe_flex_dispatcher_num_sms", _VIRTUAL)


@megatron_error(
    "RTR020",
    hint="Use SwiGLU, gated quick_gelu or fused squared ReLU, or turn virtual experts off.",
    bad=_VIRTUAL_EXPERTS | {"activation_func": "gelu"},
    good=SWIGLU,
    since="0.21",
)
def virtual_experts_have_a_fused_activation(c: Subject) -> Problems:
    """Virtual experts run only the activations that have a kernel which also applies the routing
    weight."""
    if c.moe_virtual_expert_load_balance:
        if c.gated_linear_unit:
            yield from needs(c, _VIRTUAL, activation_func=("silu", "quick_gelu"))
        else:
            yield from needs(
                c, _VIRTUAL, activation_func="squared_relu", use_fused_weighted_squared_relu=True
            )


@megatron_error(
    "RTR021",
    hint="Change the size named, or turn virtual experts off.",
    bad=_VIRTUAL_EXPERTS | {"moe_ffn_hidden_size": 192},
    fix={_VIRTUAL: False},
    since="0.21",
)
def virtual_experts_fit_their_kernels(c: Subject) -> Problems:
    """The planner handles 2 to 64 ranks with equal shares of at most 8,192 experts, up to 32 of
    them for a token, and copies weights in tiles of 128."""
    if c.moe_virtual_expert_load_balance:
        experts = c.num_moe_experts or 0
        for name, least, most in (
            ("expert_model_parallel_size", 2, 64),
            ("num_moe_experts", 1, 8192),
            ("moe_router_topk", 1, min(32, experts or 32)),
        ):
            if not least <= (getattr(c, name) or 0) <= most:
                message = f"{_VIRTUAL} needs {name} from {least} to {most}"
                yield Problem(f"{message} (it is {show(getattr(c, name))})", (name, _VIRTUAL))
        if experts:
            yield from multiple_of(c, "num_moe_experts", "expert_model_parallel_size")
            yield from expert_widths_in_tiles(c, _VIRTUAL)


@megatron_error(
    "RTR022",
    hint="Capture moe in place of moe_router and moe_preprocess.",
    bad=_VIRTUAL_EXPERTS | graphs("transformer_engine", "moe_router"),
    fix={"cuda_graph_modules": ["moe"]},
    since="0.21",
)
def virtual_experts_are_captured_whole(c: Subject) -> Problems:
    """A layer with virtual experts has fixed shapes throughout, and no seam after its router."""
    if c.moe_virtual_expert_load_balance and c.cuda_graph_impl in ("local", "transformer_engine"):
        for part in captured(c, "moe_router", "moe_preprocess")[:1]:
            yield clash(c, part, _VIRTUAL)


def expert_widths_in_tiles(c: Subject, cause: str) -> Problems:
    for name in ("moe_latent_size" if c.moe_latent_size else "hidden_size", "moe_ffn_hidden_size"):
        if (width := getattr(c, name)) % 128:
            message = f"{cause} needs {name} to be a multiple of 128 (it is {width})"
            yield Problem(message, (name, cause))
