"""The experts of a Hugging Face model, in Megatron's fields."""

from typing import Literal

from moeconf.config.declare import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from moeconf.formats.huggingface.keys import Keys

# transformers takes each of these for the others, and saves under whichever the family prefers.
_EXPERT_COUNTS = {
    "mixtral": ("num_local_experts", "num_experts"),
    "qwen": ("num_experts", "num_local_experts"),
    "deepseek": ("n_routed_experts", "num_local_experts", "num_experts"),
}


def read_experts(keys: Keys, layers: int | None) -> None:
    style = keys.family.experts
    assert style is not None
    with keys.making("num_moe_experts"):
        count = keys.get(NonNegativeInt | None, *_EXPERT_COUNTS[style])
        if not count:
            keys.reading.values.pop("moe_router_dtype", None)
            return
        keys.set("num_moe_experts", count)
    keys.copy("moe_router_topk", PositiveInt, "num_experts_per_tok", "experts_per_token")
    width = "intermediate_size" if style == "mixtral" else "moe_intermediate_size"
    keys.copy("moe_ffn_hidden_size", PositiveInt, width)
    if style == "deepseek":
        _read_deepseek_layers(keys, layers)
        _read_deepseek_router(keys)
        return
    keys.copy("moe_aux_loss_coeff", NonNegativeFloat, "router_aux_loss_coef")
    with keys.making("moe_router_pre_softmax"):
        # A softmax over the chosen experts equals one over all, renormalised over the chosen.
        renormalised = not keys.has_default("norm_topk_prob") or keys.get(bool, "norm_topk_prob")
        keys.set("moe_router_pre_softmax", not renormalised)
    if keys.has_default("router_jitter_noise"):
        with keys.making("moe_input_jitter_eps"):
            keys.set("moe_input_jitter_eps", keys.get(float, "router_jitter_noise") or None)
    if keys.has_default("swiglu_limit"):
        keys.copy("activation_func_clamp_value", PositiveFloat, "swiglu_limit")
    if style == "qwen":
        _read_qwen_layers(keys, layers)


def _set_expert_layers(keys: Keys, pattern: list[int]) -> None:
    keys.set("moe_layer_freq", 1 if all(pattern) else pattern)


def _read_qwen_layers(keys: Keys, layers: int | None) -> None:
    with keys.making("moe_layer_freq"):
        dense = set(keys.get(list[int] | None, "mlp_only_layers") or ())
        step = keys.get(PositiveInt, "decoder_sparse_step")
        _set_expert_layers(
            keys, [int(i not in dense and (i + 1) % step == 0) for i in range(layers or 0)]
        )
    if keys.has_default("shared_expert_intermediate_size"):
        with keys.making("moe_shared_expert_intermediate_size", "moe_shared_expert_gate"):
            if width := keys.get(NonNegativeInt, "shared_expert_intermediate_size"):
                keys.set("moe_shared_expert_intermediate_size", width)
                keys.set("moe_shared_expert_gate", True)


def _read_deepseek_layers(keys: Keys, layers: int | None) -> None:
    with keys.making("moe_layer_freq"):
        first = keys.get(NonNegativeInt, "first_k_dense_replace")
        step = keys.get(PositiveInt, "moe_layer_freq", default=1)
        _set_expert_layers(keys, [int(i >= first and i % step == 0) for i in range(layers or 0)])
    with keys.making("moe_shared_expert_intermediate_size"):
        if shared := keys.get(NonNegativeInt | None, "n_shared_experts"):
            width = keys.get(PositiveInt, "moe_intermediate_size")
            keys.set("moe_shared_expert_intermediate_size", shared * width)


def _read_deepseek_router(keys: Keys) -> None:
    keys.reading.set("moe_router_pre_softmax", True)
    keys.copy("moe_router_topk_scaling_factor", PositiveFloat, "routed_scaling_factor")
    with keys.making("moe_router_score_function"):
        score = keys.get(Literal["softmax", "sigmoid"], "scoring_func")
        keys.set("moe_router_score_function", score)
        if score == "sigmoid" and not keys.get(bool, "norm_topk_prob", default=False):
            keys.cannot_express("sigmoid scores that are not renormalised over the chosen experts")
    method = None
    with keys.making("moe_router_enable_expert_bias"):
        method = keys.get(Literal["greedy", "group_limited_greedy", "noaux_tc"], "topk_method")
        keys.set("moe_router_enable_expert_bias", method == "noaux_tc")
    keys.copy("moe_router_num_groups", PositiveInt | None, "n_group")
    keys.copy("moe_router_group_topk", PositiveInt | None, "topk_group")
    values = keys.reading.values
    if method == "greedy" and values.get("moe_router_num_groups") != 1:  # it ignores the groups
        values.update(moe_router_num_groups=None, moe_router_group_topk=None)
    if method:
        _compare_routing(keys, ranked_by=2 if method == "noaux_tc" else 1)
    if not keys.has_default("aux_loss_alpha"):
        return
    keys.copy("moe_aux_loss_coeff", NonNegativeFloat, "aux_loss_alpha")
    with keys.making("moe_router_load_balancing_type"):
        by_sequence = keys.get(bool, "seq_aux", default=True)
        keys.set("moe_router_load_balancing_type", "seq_aux_loss" if by_sequence else "aux_loss")


def _compare_routing(keys: Keys, ranked_by: int) -> None:
    """Report where Megatron would route otherwise than a model that ranks each group of experts
    by its best `ranked_by`."""
    values = keys.reading.values
    topk, groups = values.get("moe_router_topk"), values.get("moe_router_num_groups")
    chosen = values.get("moe_router_group_topk")
    if topk and groups and chosen and chosen < groups and (best := topk // chosen) != ranked_by:
        with keys.making():
            keys.get(PositiveInt, "topk_group")
            keys.cannot_express(f"groups ranked by their best {ranked_by}, not their best {best}")
    if topk == 1 and values.get("moe_router_score_function") == "sigmoid":
        with keys.making():
            if keys.get(bool, "norm_topk_prob", default=False):
                keys.cannot_express("a single expert's sigmoid score renormalised to 1")
