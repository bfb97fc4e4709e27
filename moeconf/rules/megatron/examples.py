"""Healthy settings from which the rules' examples start."""

from typing import Any

Settings = dict[str, Any]

MOE: Settings = {"num_moe_experts": 8, "moe_ffn_hidden_size": 512, "add_bias_linear": False}
GROUPED: Settings = MOE | {"moe_grouped_gemm": True}
EP2: Settings = MOE | {"expert_model_parallel_size": 2, "moe_token_dispatcher_type": "alltoall"}
BF16: Settings = {"bf16": True, "params_dtype": "bfloat16"}
FLEX: Settings = EP2 | BF16 | {"moe_token_dispatcher_type": "flex", "moe_router_dtype": "fp32"}
TP2: Settings = {"tensor_model_parallel_size": 2, "sequence_parallel": True}
PP2: Settings = {"pipeline_model_parallel_size": 2, "pipeline_dtype": "bfloat16"}
MLA: Settings = {"multi_latent_attention": True}
SWIGLU: Settings = {"gated_linear_unit": True, "activation_func": "silu"}
FUSED_EXPERTS: Settings = GROUPED | SWIGLU | {"use_transformer_engine_op_fuser": True}
MXFP8: Settings = {"fp8": "e4m3", "fp8_recipe": "mxfp8"}
PACKING: Settings = {"sequence_packing_scheduler": "dp_balanced", "max_seqlen_per_dp_cp_rank": 4096}
FULL_RECOMPUTE: Settings = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}
NO_RECOMPUTE: Settings = dict.fromkeys(FULL_RECOMPUTE)
EP_OVERLAP: Settings = EP2 | BF16 | {"overlap_moe_expert_parallel_comm": True}
NO_DROPOUT: Settings = {"attention_dropout": 0.0, "hidden_dropout": 0.0}
SHARED: Settings = {"moe_shared_expert_intermediate_size": 512}
PADDED: Settings = {"moe_expert_capacity_factor": 1.0, "moe_pad_expert_input_to_capacity": True}
DSA: Settings = MLA | {
    "experimental_attention_variant": "dsa",
    "add_bias_linear": False,
    "dsa_indexer_n_heads": 8,
    "dsa_indexer_head_dim": 64,
    "dsa_indexer_topk": 32,
}
OPTIMIZED: Settings = {
    "transformer_impl": "inference_optimized",
    "normalization": "RMSNorm",
    "add_bias_linear": False,
}
OPTIMIZED_MOE: Settings = OPTIMIZED | MOE | {"moe_router_dtype": "fp32"}
FLASHINFER: Settings = OPTIMIZED_MOE | {"inference_grouped_gemm_backend": "flashinfer"}
INVARIANT: Settings = BF16 | {
    "batch_invariant_mode": True,
    "attention_backend": "flash",
    "flash_attention_version": 3,
    "attention_dropout": 0.0,
}


def selective(*modules: str) -> Settings:
    return {"recompute_granularity": "selective", "recompute_modules": list(modules)}


def offloading(*modules: str) -> Settings:
    return {"fine_grained_activation_offloading": True, "offload_modules": list(modules)}


def graphs(impl: str, *modules: str) -> Settings:
    return {"cuda_graph_impl": impl, "cuda_graph_modules": list(modules)}


def scopes(impl: str, *modules: str) -> Settings:
    """`graphs`, as releases before 0.18 write it."""
    return {"cuda_graph_impl": impl, "cuda_graph_scope": list(modules)}


def with_engine(version: str) -> Settings:
    """The environment of a target with this version of Transformer Engine."""
    return {"versions": {"transformer_engine": version}}
