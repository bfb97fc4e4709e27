"""The experts of a Hugging Face model, in Megatron's fields."""

import functools
import re
from collections.abc import Callable
from typing import Literal

from moeconf.config.declare import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from moeconf.readers.huggingface.keys import ModelKeys

Part = Callable[[ModelKeys], None]


def sizes(keys: ModelKeys) -> None:
    with keys.making("num_moe_experts"):
        # transformers takes each of these for the other, and saves under the family's choice.
        names = ("num_experts", "num_local_experts")
        has_layers = "E" in keys.values.get("hybrid_layer_pattern", "E")
        if not has_layers or not (count := keys.get(NonNegativeInt | None, *names)):
            keys.dense = True
            keys.values.pop("moe_router_dtype", None)
            return
        keys.set("num_moe_experts", count)
    keys.copy("moe_router_topk", PositiveInt, "num_experts_per_tok", "experts_per_token")
    keys.copy("moe_ffn_hidden_size", PositiveInt, "moe_intermediate_size")
    for field, kind, name in (
        ("moe_aux_loss_coeff", NonNegativeFloat, "router_aux_loss_coef"),
        ("activation_func_clamp_value", PositiveFloat, "swiglu_limit"),
        ("moe_latent_size", PositiveInt | None, "moe_latent_size"),
    ):
        if keys.has_default(name):
            keys.copy(field, kind, name)


def _unless_dense(part: Part) -> Part:
    return functools.wraps(part)(lambda keys: None if keys.dense else part(keys))


@_unless_dense
def softmax_router(keys: ModelKeys) -> None:
    with keys.making("moe_router_pre_softmax"):
        # A softmax over the chosen experts equals one over all, renormalised over the chosen.
        renormalised = not keys.has_default("norm_topk_prob") or keys.get(bool, "norm_topk_prob")
        keys.set("moe_router_pre_softmax", not renormalised)
    if keys.has_default("router_jitter_noise"):
        with keys.making("moe_input_jitter_eps"):
            keys.set("moe_input_jitter_eps", keys.get(float, "router_jitter_noise") or None)


def _expert_layers(has_experts: Callable[[ModelKeys], list[bool]]) -> Part:
    @_unless_dense
    def read(keys: ModelKeys) -> None:
        with keys.making("moe_layer_freq"):
            pattern = [*map(int, has_experts(keys))]
            keys.set("moe_layer_freq", 1 if all(pattern) else pattern)

    return read


@_expert_layers
def every_nth_layer(keys: ModelKeys) -> list[bool]:
    dense = set(keys.get(list[int] | None, "mlp_only_layers") or ())
    step = keys.get(PositiveInt, "decoder_sparse_step")
    return [i not in dense and (i + 1) % step == 0 for i in range(keys.layers)]


@_expert_layers
def dense_layers_first(keys: ModelKeys) -> list[bool]:
    if keys.has_default("mlp_layer_types") and (
        listed := keys.per_layer("mlp_layer_types", dense=False, sparse=True)
    ):
        return listed
    if keys.has_default("moe_layers_enum") and (
        numbers := keys.get(str | list[int] | None, "moe_layers_enum")
    ):
        chosen = set(re.findall("[0-9]+", str(numbers)))
        return [str(i) in chosen for i in range(keys.layers)]
    first = keys.get(NonNegativeInt, "first_k_dense_replace")
    step = keys.get(PositiveInt | list[Literal[0, 1]], "moe_layer_freq", default=1)
    if isinstance(step, list):
        return [*map(bool, keys.shortened(step))]
    return [i >= first and i % step == 0 for i in range(keys.layers)]


@_expert_layers
def range_of_layers(keys: ModelKeys) -> list[bool]:
    first = keys.get(NonNegativeInt, "moe_layer_start_index", default=1)
    last = keys.get(int, "moe_layer_end_index", default=-1)
    step = keys.get(PositiveInt, "moe_layer_interval", default=1)
    span = range(first, keys.layers if last == -1 else last + 1)
    return [i in span and (i + 1) % step == 0 for i in range(keys.layers)]


@_expert_layers
def listed_layers(keys: ModelKeys) -> list[bool]:
    listed = keys.get(list[int] | None, "moe_layers", default=None)
    step = keys.get(PositiveInt, "interleave_moe_layer_step", default=1)
    chosen = set(range(step - 1, keys.layers, step) if listed is None else listed)
    return [i in chosen for i in range(keys.layers)]


@_unless_dense
def gated_shared_expert(keys: ModelKeys) -> None:
    with keys.making("moe_shared_expert_intermediate_size", "moe_shared_expert_gate"):
        if width := keys.get(NonNegativeInt, "shared_expert_intermediate_size"):
            keys.set("moe_shared_expert_intermediate_size", width)
            keys.set("moe_shared_expert_gate", True)


@_unless_dense
def shared_experts(keys: ModelKeys) -> None:
    with keys.making("moe_shared_expert_intermediate_size"):
        if keys.has_default("shared_intermediate_size"):
            width = keys.get(NonNegativeInt, "shared_intermediate_size")
        else:
            count = keys.get(NonNegativeInt | None, "n_shared_experts")
            width = count and count * keys.get(PositiveInt, "moe_intermediate_size")
        if width:
            keys.set("moe_shared_expert_intermediate_size", width)


@_unless_dense
def scaled_router(keys: ModelKeys) -> None:
    """DeepSeek's router, with its groups of experts and its balancing bias."""
    keys.reading.set("moe_router_pre_softmax", True)
    keys.copy("moe_router_topk_scaling_factor", PositiveFloat | None, "routed_scaling_factor")
    with keys.making("moe_router_score_function"):
        score = keys.get(Literal["softmax", "sigmoid", "sqrtsoftplus"], "scoring_func")
        keys.set("moe_router_score_function", score)
        if score == "sigmoid" and not keys.get(bool, "norm_topk_prob", default=False):
            keys.cannot_express("sigmoid scores that are not renormalised over the chosen experts")
    method = None
    with keys.making("moe_router_enable_expert_bias"):
        method = keys.get(Literal["greedy", "group_limited_greedy", "noaux_tc"], "topk_method")
        keys.set("moe_router_enable_expert_bias", method == "noaux_tc")
    keys.copy("moe_router_num_groups", PositiveInt | None, "n_group")
    keys.copy("moe_router_group_topk", PositiveInt | None, "topk_group")
    values = keys.values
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


def _compare_routing(keys: ModelKeys, ranked_by: int) -> None:
    """Report where Megatron would route otherwise than a model that ranks each group of experts
    by its best `ranked_by`."""
    values = keys.values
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
