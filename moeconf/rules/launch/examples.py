"""Healthy configs that the rules' failing examples start from."""

from moeconf.diagnostics import Edit
from moeconf.rules.edits import EP, PP, TP, VPP

BF16: Edit = {"bf16": True, "params_dtype": "bfloat16"}
MOE: Edit = {"num_moe_experts": 8, "moe_ffn_hidden_size": 512, "add_bias_linear": False}
SWIGLU: Edit = {"activation_func": "silu", "gated_linear_unit": True}
FLEX: Edit = {**MOE, **BF16, EP: 8, "moe_token_dispatcher_type": "flex"}
PIPELINE: Edit = {PP: 4, "pipeline_dtype": "bfloat16"}
INTERLEAVED: Edit = {**PIPELINE, VPP: 2}
TENSOR_PARALLEL: Edit = {TP: 4, "sequence_parallel": True}
FP8: Edit = {**BF16, "fp8": "hybrid"}
GDN: Edit = {
    "experimental_attention_variant": "gdn",
    "linear_attention_freq": 4,
    "activation_func": "silu",
}
MLA: Edit = {"multi_latent_attention": True, "add_bias_linear": False}
DSA: Edit = {
    "experimental_attention_variant": "dsa",
    "dsa_indexer_n_heads": 8,
    "dsa_indexer_head_dim": 128,
    "dsa_indexer_topk": 64,
}
