"""The dense MLP, and the MoE layer with its router, dispatcher and experts."""

import math

from moeconf.model.backend import has_our_experts
from moeconf.model.blocks.sheet import FLOAT32, INT64, Sheet, Term

ROUTED = Term("routed experts", "ep+etp")
_DISPATCH = "token dispatch"
_SMALLEST_RANK = 16
_FP8_BLOCK = 128


def dense_mlp(s: Sheet) -> None:
    s.normed_input("dense MLP", alone=not s.engine, norm="mlp_norm")
    s.checkpointed = "mlp" in s.recomputed
    _mlp(s, "dense MLP", s.c.ffn_hidden_size)


def moe(s: Sheet) -> None:
    c = s.c
    s.norm(c.hidden_size)
    s.keep("norms", s.residual, offload="mlp_norm")
    s.keep("router", s.hidden, "layernorm")
    whole = s.checkpointed = "moe" in s.recomputed or c.moe_layer_recompute
    if shared := c.moe_shared_expert_intermediate_size:
        s.checkpointed = whole or "shared_experts" in s.recomputed
        _mlp(s, "shared experts", shared)
        if c.moe_shared_expert_gate:
            s.weight(Term("shared experts", "none"), c.hidden_size)
            s.keep("shared experts", s.hidden)
        if not whole:
            s.release()
    _router(s)
    if latent := c.moe_latent_size:
        term = Term("latent projections", "none")
        s.whole(term, c.hidden_size, latent)
        _routed(s, latent)
        s.keep(term.name, s.own_tokens * latent * s.operand)
        s.whole(term, latent, c.hidden_size)
        s.weight(term, (latent + c.hidden_size) * c.add_bias_linear)
        if c.moe_use_norm_before_up_proj:
            s.norm(latent, s.own_tokens)
    else:
        _routed(s, c.hidden_size)


def _mlp(s: Sheet, name: str, width: int) -> None:
    c, term = s.c, Term(name, "tp")
    inner = width * (2 if c.gated_linear_unit else 1)
    values = s.tokens * width / s.tp
    s.column(term, c.hidden_size, inner)
    s.weight(term, inner * c.add_bias_linear)
    s.keep(name, values * _activation_input(s))
    s.keep(name, values * _activation_steps(s, weighted=False))
    s.scratch(name, values * (1 + inner / width) * s.item)
    s.keep(name, values * s.operand)
    s.row(term, width, c.hidden_size)
    s.weight(Term(name, "none"), c.hidden_size * c.add_bias_linear)


def _activation_input(s: Sheet) -> int:
    """The bytes that the activation keeps of its input, for each value that it puts out."""
    c = s.c
    item = 1 if c.activation_func_fp8_input_store and c.bias_activation_fusion else s.item
    return item * (2 if c.gated_linear_unit else 1)


def _activation_steps(s: Sheet, weighted: bool) -> int:
    """Likewise for the results between the steps of an activation that is not one kernel."""
    c = s.c
    if c.bias_activation_fusion or (weighted and c.use_fused_weighted_squared_relu):
        return 0
    factors = 2 if c.gated_linear_unit and not c.use_te_activation_func else 0
    clamped = 1 if factors and c.activation_func_clamp_value is not None else 0
    return (factors + clamped + weighted) * s.item


def _router_item(s: Sheet) -> int:
    return {"fp32": FLOAT32, "fp64": 8}.get(s.c.moe_router_dtype or "", s.item)


def _router(s: Sheet) -> None:
    c = s.c
    experts = c.num_moe_experts or 0
    s.weight(Term("router", "none"), experts * (c.hidden_size + c.add_bias_linear))
    # The scores of the top-k and of the balancing loss, and the map of choices.
    s.keep("router", s.own_tokens * experts * (_router_item(s) + FLOAT32 + 1))
    if not c.moe_permute_fusion:  # a slice of the sorted map keeps all of it alive
        s.keep(_DISPATCH, s.own_tokens * experts * INT64)


def _routed(s: Sheet, outer: int) -> None:
    c = s.c
    experts, width = c.num_moe_experts or 1, c.moe_ffn_hidden_size or 0
    etp, ep = c.expert_tensor_parallel_size, c.expert_model_parallel_size
    sent = s.own_tokens * c.moe_router_topk
    load = s.load.imbalance
    if (factor := c.moe_expert_capacity_factor) is not None:
        load = min(load, factor)
        if c.moe_pad_expert_input_to_capacity:
            sent, load = math.ceil(sent / experts * factor) * experts, 1
    if c.moe_expert_rank_capacity_factor and not c.moe_paged_stash:
        load = c.moe_expert_rank_capacity_factor  # the buffers have this size, whatever comes
    rows = sent * etp * load
    (_fused_experts if has_our_experts(c) else _experts)(s, rows, outer, width)
    s.weight(ROUTED, experts * width * (2 if c.gated_linear_unit else 1) * c.add_bias_linear)
    s.weight(Term(ROUTED.name, "ep"), experts * outer * c.add_bias_linear)

    row = outer * s.item
    if c.moe_token_dispatcher_type == "allgather":
        # The experts' output, and every rank's tokens before and after the experts.
        # They are summed over the ranks in the router's dtype.
        copies = 2 + (_router_item(s) / s.item if _router_item(s) > s.item else 0)
        moving = rows + copies * s.own_tokens * ep * etp
    elif c.moe_token_dispatcher_type == "flex":
        moving = 2 * rows  # the experts' output, and the rows as they travel
    elif experts > ep:
        moving = sent + 3 * rows  # as sent, as received, the experts' output, and that sorted back
    else:
        moving = 2 * sent + rows
    s.scratch(_DISPATCH, moving * row)
    if c.deterministic_mode and not c.moe_permute_fusion:  # index_add keeps what it adds
        s.keep(_DISPATCH, (rows if c.moe_token_dispatcher_type != "alltoall" else sent) * row)


def _experts(s: Sheet, rows: float, outer: int, width: int) -> None:
    """Megatron's grouped or sequential experts, on rows that arrive sorted."""
    c, name = s.c, ROUTED.name
    experts, etp = c.num_moe_experts or 1, c.expert_tensor_parallel_size
    inner = width * (2 if c.gated_linear_unit else 1)
    grouped = s.engine and c.moe_grouped_gemm
    at_once = rows if grouped else rows * c.expert_model_parallel_size / experts
    values, recompute = rows * width / etp, "moe_act" if grouped else ""
    s.keep(name, rows * outer * s.operand, offload="expert_fc1")
    s.adapter_dropout(rows * outer)
    s.linear(ROUTED, outer, inner, rows * outer + at_once * inner / etp, experts)
    s.keep(name, values * _activation_input(s), offload="moe_act")
    s.keep(name, values * _activation_steps(s, weighted=True), recompute, "moe_act")
    s.scratch(name, at_once * (width + inner) / etp * s.item)
    s.keep(name, values * s.operand, recompute)
    s.adapter_dropout(values)
    s.linear(ROUTED, width, outer, rows * outer + at_once * width / etp, experts)


def _fused_experts(s: Sheet, rows: float, outer: int, width: int) -> None:
    """Ours in their place. They rebuild the activation instead of keeping it."""
    c, name = s.c, ROUTED.name
    experts, etp = c.num_moe_experts or 1, c.expert_tensor_parallel_size
    inner = width * (2 if c.gated_linear_unit else 1)
    s.matrix(ROUTED, outer, inner, experts)
    s.matrix(ROUTED, width, outer, experts)
    held = experts / c.expert_model_parallel_size
    s.keep(name, rows * inner / etp * s.item)
    if c.fp8:
        # The bytes of a quantized column: each expert's rows fill whole blocks, each with a scale.
        column = (rows + held * _FP8_BLOCK) * (1 + FLOAT32 / _FP8_BLOCK)
        s.keep(name, column * outer)
        # The output's gradient in FP8 by rows and by columns, then that of the pre-activation.
        quantized = column * (outer + max(outer, (2 * inner + width) / etp))
        flow = rows * (outer + width / etp) * s.item + quantized
    else:
        s.keep(name, rows * outer * s.item)
        # Beside the output's gradient: the activation and its input's gradient, then the rows'.
        flow = rows * (outer + max((width + inner) / etp, outer)) * s.item
    if s.has_adapters:
        # At the rank that the kernels pad to: each row's values, and a copy of the factors.
        rank = 2 ** math.ceil(math.log2(max(c.lora_rank or 0, _SMALLEST_RANK)))
        copies = 1 if c.lora_expert_sharing == "both" else held
        s.keep(name, (2 * rows + copies * (2 * outer + inner + width)) * rank * s.item)
    elif not c.gradient_accumulation_fusion:  # autograd gets one projection's gradients at once
        flow += outer * inner * experts / s.ways[ROUTED.split] * s.item
    s.scratch(name, flow)
