"""The jobs that are run: one for each bug, and near neighbours that keep the rules exact."""

from collections.abc import Mapping
from typing import Any, NamedTuple

Values = dict[str, Any]

TP, PP, CP = "tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size"
EP, ETP = "expert_model_parallel_size", "expert_tensor_parallel_size"
_SMALL_JOB = {
    "num_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "normalization": "RMSNorm",
    "add_bias_linear": False,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "num_moe_experts": 4,
    "moe_ffn_hidden_size": 16,
    "moe_grouped_gemm": True,
    "moe_token_dispatcher_type": "alltoall",
    "moe_router_dtype": "fp32",
    "vocab_size": 64,
    "seq_length": 16,
    "micro_batch_size": 1,
    "global_batch_size": 4,
    ETP: 1,
}


class Case(NamedTuple):
    gpus: int
    layout: Values
    """The settings that should not change the result. The one-rank twin goes without them."""
    model: Mapping[str, Any] = {}
    """The settings that the twin has too."""
    shows: str | None = None
    """The code of the bug that this case stands for in the docs."""
    way_out: Values | None = None
    """An edit of the layout that avoids that bug. It is run as a case of its own."""
    only_side_losses: bool = False
    """The language-model loss counts for nothing, so the others' scale can be read off."""
    masks_padding: bool = False
    lora: Values | None = None
    """The arguments of Bridge's `LoRA`."""
    in_bridges_loop: bool = True
    twins_layout: Mapping[str, Any] = {}
    tolerance: float = 0.01
    """The share by which a right update may be off."""

    @property
    def values(self) -> Values:
        return _SMALL_JOB | self.model | self.layout

    def has_wrong_update(self, row: Values) -> bool:
        return row["error"] > self.tolerance

    def has_wrong_norm(self, row: Values) -> bool:
        return abs(row["norm"] - 1) > 0.002

    def on_one_rank(self) -> "Case":
        same = {"only_side_losses": self.only_side_losses, "lora": self.lora}
        return Case(1, self.twins_layout, self.model, **same)


_TP2 = {TP: 2, "sequence_parallel": True}
_TP2_EP2 = _TP2 | {EP: 2}
_TP2_ETP2 = _TP2 | {ETP: 2}
_SHARDED = {"use_distributed_optimizer": True}
_AVERAGED = {"ddp_average_in_collective": True}
_SEQUENTIAL = {"moe_grouped_gemm": False}
_SHARED_EXPERT = {"moe_shared_expert_intermediate_size": 16}
_OVERLAPPED = {"moe_shared_expert_overlap": True}
_MTP = {"mtp_num_layers": 1}
_MLA = {
    "multi_latent_attention": True,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_head_dim": 8,
    "qk_pos_emb_head_dim": 8,
    "v_head_dim": 16,
    "qk_layernorm": True,
    "rope_type": "rope",
}
_DSA = {
    "experimental_attention_variant": "dsa",
    "dsa_indexer_n_heads": 2,
    "dsa_indexer_head_dim": 16,
    "dsa_indexer_topk": 16,
    "dsa_indexer_loss_coeff": 1.0,
}
_FULL_RECOMPUTE = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}
_FP8 = {"fp8": "e4m3", "fp8_recipe": "tensorwise"}
_PER_TOKEN, _PER_BATCH = {"calculate_per_token_loss": True}, {"calculate_per_token_loss": False}
_AUX = {"moe_aux_loss_coeff": 1.0}
_SEQ_AUX = _AUX | {"moe_router_load_balancing_type": "seq_aux_loss"}
_GLOBAL_AUX = _AUX | {"moe_router_load_balancing_type": "global_aux_loss"}
_Z = {"moe_z_loss_coeff": 0.1}

_LAYOUTS = {
    "DP 2": Case(2, {}, _AUX),
    "EP 2": Case(2, {EP: 2} | _SHARDED, _AUX),
    "PP 2": Case(2, {PP: 2}, _AUX | _MTP),
    "CP 2": Case(2, {CP: 2}, _AUX | _Z),
    "ETP 2": Case(2, {ETP: 2}, shows="BUG001", way_out={EP: 2, ETP: 1}),
    "TP 2, ETP 1": Case(2, _TP2 | _SHARDED),
    "TP 2, ETP 1, sequential experts": Case(2, _TP2, _SEQUENTIAL),
    "EP 2, averaged in the collective": Case(4, {EP: 2} | _SHARDED | _AVERAGED),
    "EP 2, two optimizer instances": Case(
        4, {EP: 2, "num_distributed_optimizer_instances": 2} | _SHARDED
    ),
    "EP 2, recomputed": Case(2, {EP: 2} | _FULL_RECOMPUTE, _SEQ_AUX | _Z | _MTP),
    "TP 2, EP 2": Case(2, _TP2_EP2 | _SHARDED, shows="BUG101", way_out=_SEQUENTIAL),
    "TP 2, EP 2, bf16": Case(2, _TP2_EP2 | _SHARDED, {"bf16": True}, tolerance=0.2),
    "TP 2, ETP 2": Case(2, _TP2_ETP2),
    "TP 2, MLA": Case(2, _TP2_ETP2, _MLA | _SEQUENTIAL, shows="BUG102", way_out={TP: 1, ETP: 1}),
    "TP 2, latent experts": Case(2, _TP2_EP2, {"moe_latent_size": 16} | _SEQUENTIAL),
    "TP 2, not initialized": Case(
        2,
        _TP2_EP2 | {"perform_initialization": False},
        _SEQUENTIAL,
        shows="BUG103",
        way_out={"perform_initialization": True},
    ),
    "TP 2, gated and overlapped shared expert": Case(
        2, _TP2_EP2 | _OVERLAPPED, _SHARED_EXPERT | _SEQUENTIAL | {"moe_shared_expert_gate": True}
    ),
    "TP 2, MTP, one KV group": Case(
        2, _TP2_EP2, _MTP | _SEQUENTIAL | {"num_query_groups": 1, "qk_layernorm": True}
    ),
    "PP 2, MTP, Muon": Case(2, {PP: 2}, _MTP | {"optimizer": "muon"}, "BUG002", {PP: 1}),
    "MTP in FP8, recomputed": Case(
        1, _FP8 | _FULL_RECOMPUTE, _MTP, "BUG003", {"recompute_method": "block"}
    ),
    "PP 2, Muon": Case(2, {PP: 2}, {"optimizer": "muon"}),
}

_SIDE_LOSSES = {
    "aux loss, TP 2, per token": Case(
        2, _TP2_EP2 | _PER_TOKEN, _AUX | _SEQUENTIAL, shows="BUG201", way_out=_PER_BATCH
    ),
    "aux loss, CP 2, per token": Case(2, {CP: 2} | _PER_TOKEN, _AUX),
    "aux loss, EP 2, per token": Case(2, {EP: 2} | _PER_TOKEN, _AUX | _Z),
    "z-loss, CP 2, per token": Case(2, {CP: 2} | _PER_TOKEN, _Z),
    "z-loss, CP 2, per token, masked": Case(2, {CP: 2} | _PER_TOKEN, _Z, masks_padding=True),
    "aux loss, TP 2, per token, masked": Case(
        2, _TP2_EP2 | _PER_TOKEN, _AUX | _SEQUENTIAL, "BUG203", _PER_BATCH, masks_padding=True
    ),
    "sequence loss, CP 2, per token, masked": Case(
        2, {CP: 2} | _PER_TOKEN, _SEQ_AUX, masks_padding=True
    ),
    "sequence loss, micro-batch 2, per token": Case(
        1, {"micro_batch_size": 2} | _PER_TOKEN, _SEQ_AUX, "BUG202", {"micro_batch_size": 1}
    ),
    "sequence loss, micro-batch 2": Case(1, {"micro_batch_size": 2}, _SEQ_AUX),
    "global loss, DP 2": Case(2, {}, _GLOBAL_AUX, "BUG204", twins_layout={"micro_batch_size": 2}),
    "global loss, DP 2, per token": Case(
        2, _PER_TOKEN, _GLOBAL_AUX, twins_layout={"micro_batch_size": 2}
    ),
    "indexer loss, four micro-batches": Case(
        1, {}, _MLA | _DSA, "BUG205", {"micro_batch_size": 4}, twins_layout={"micro_batch_size": 4}
    ),
    "indexer loss, per token": Case(
        1, _PER_TOKEN, _MLA | _DSA, twins_layout={"micro_batch_size": 4}
    ),
    "global loss, CP 2": Case(2, {CP: 2}, _GLOBAL_AUX),
    # A rank averages over its own labels, and one of them has 7 of them where the other has 8.
    "MTP loss, CP 2": Case(2, {CP: 2}, _MTP, tolerance=0.15),
}

_STRATEGY = "data_parallel_sharding_strategy"
_FSDP = _SHARDED | {"use_megatron_fsdp": True, _STRATEGY: "optim_grads_params"}
_NO_SHARD = _FSDP | {
    _STRATEGY: "no_shard",
    "overlap_param_gather": True,
    "overlap_grad_reduce": True,
}
_UNDER_FSDP = {
    "FSDP": Case(2, _FSDP),
    "FSDP, EP 2": Case(2, _FSDP | {EP: 2}),
    "FSDP, EP 2, optim": Case(2, _FSDP | {EP: 2, _STRATEGY: "optim"}),
    "FSDP, EP 2, one micro-batch": Case(
        2, _FSDP | {EP: 2, "micro_batch_size": 2}, {}, "BUG011", {"overlap_grad_reduce": True}
    ),
    "FSDP, EP 2, overlapped": Case(
        2, _FSDP | {EP: 2, "overlap_grad_reduce": True}, {}, "BUG008", {_STRATEGY: "optim"}
    ),
    "FSDP, EP 2, per token": Case(2, _FSDP | {EP: 2} | _PER_TOKEN),
    "FSDP, EP 2, whole weights": Case(2, _FSDP | {EP: 2, _STRATEGY: "optim_grads"}),
    "FSDP, EP 2 of 4": Case(4, _FSDP | {EP: 2}, {"global_batch_size": 8}),
    "FSDP, EP 2 of 4, averaged": Case(
        4, _FSDP | {EP: 2} | _AVERAGED, {}, "BUG009", {"ddp_average_in_collective": False}
    ),
    "FSDP, EP 2, averaged": Case(2, _FSDP | {EP: 2} | _AVERAGED),
    "FSDP, optim, overlapped": Case(2, _FSDP | {_STRATEGY: "optim", "overlap_grad_reduce": True}),
    "FSDP, one rank": Case(1, _FSDP, shows="BUG010", way_out={_STRATEGY: "optim"}),
    "FSDP, averaged": Case(2, _FSDP | _AVERAGED),
    "FSDP, no_shard": Case(2, _NO_SHARD, shows="BUG104", way_out={_STRATEGY: "optim_grads"}),
    "FSDP, TP 2, ETP 1": Case(4, _FSDP | _TP2, _SEQUENTIAL),
    "FSDP, TP 2, EP 2": Case(4, _FSDP | _TP2_EP2),
    "FSDP, TP 2, EP 2, averaged": Case(4, _FSDP | _TP2_EP2 | _AVERAGED, _SEQUENTIAL),
    "FSDP, TP 2, MLA, not initialized": Case(
        4, _FSDP | _TP2_ETP2 | {"perform_initialization": False}, _MLA | _SEQUENTIAL
    ),
}

_FUSED = {"gradient_accumulation_fusion": True}
_ON_EXPERTS = {"target_modules": ["*.experts.*linear_fc1", "*.experts.*linear_fc2"]}
_FOR_EACH_EXPERT = _ON_EXPERTS | {"share_expert_adapters": False}
_ON_SHARED_FC1 = {"target_modules": ["*.shared_experts.linear_fc1"]}
_ON_SHARED_FC2 = {"target_modules": ["*.shared_experts.linear_fc2"]}
_WITH_LORA = {
    "LoRA, DP 2": Case(2, _FUSED, lora=_ON_EXPERTS),
    "LoRA, EP 2": Case(2, {EP: 2}, shows="BUG304", way_out={EP: 1}, lora=_ON_EXPERTS),
    "LoRA, EP 2, fused": Case(2, {EP: 2} | _FUSED, {}, "BUG301", {EP: 1}, lora=_ON_EXPERTS),
    "LoRA, EP 2, fused, in another loop": Case(
        2, {EP: 2} | _FUSED, lora=_ON_EXPERTS, in_bridges_loop=False
    ),
    "LoRA, EP 2, sequential experts": Case(2, {EP: 2} | _FUSED, _SEQUENTIAL, lora=_ON_EXPERTS),
    "LoRA for each expert, TP 2, EP 2": Case(2, _TP2_EP2 | _FUSED, lora=_FOR_EACH_EXPERT),
    "LoRA for each expert, TP 2, ETP 1": Case(2, _TP2, lora=_FOR_EACH_EXPERT),
    "LoRA, TP 2, ETP 1": Case(2, _TP2, lora=_ON_EXPERTS),
    "LoRA, ETP 2": Case(2, _TP2_ETP2, {}, "BUG302", {TP: 1, ETP: 1}, lora=_ON_EXPERTS),
    "LoRA for each expert, ETP 2": Case(2, _TP2_ETP2, lora=_FOR_EACH_EXPERT),
    "LoRA, ETP 2, sequential experts": Case(2, _TP2_ETP2, _SEQUENTIAL, lora=_ON_EXPERTS),
    "LoRA on attention, TP 2, ETP 1": Case(2, _TP2, lora={"target_modules": ["linear_proj"]}),
    "LoRA on the shared expert's fc2, overlapped": Case(
        2,
        _TP2_EP2 | _OVERLAPPED,
        _SHARED_EXPERT,
        shows="BUG303",
        way_out={"moe_shared_expert_overlap": False},
        lora=_ON_SHARED_FC2,
    ),
    "LoRA on the shared expert's fc1, overlapped": Case(
        2, _TP2_EP2 | _OVERLAPPED, _SHARED_EXPERT, lora=_ON_SHARED_FC1
    ),
}


def avoided(name: str) -> str:
    return f"{name}, avoided"


def _with_ways_out(cases: dict[str, Case]) -> dict[str, Case]:
    result = {}
    for name, case in cases.items():
        result[name] = case
        if case.way_out:
            layout = case.layout | case.way_out
            if layout.get(TP) == 1:
                layout["sequence_parallel"] = False
            result[avoided(name)] = case._replace(layout=layout, shows=None, way_out=None)
    return result


CASES = _with_ways_out(
    _LAYOUTS
    | {name: case._replace(only_side_losses=True) for name, case in _SIDE_LOSSES.items()}
    | _UNDER_FSDP
    | _WITH_LORA
)
