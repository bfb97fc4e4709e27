"""Small layers whose weights, input and output were stored by the release."""

import torch

from moeconf import ConfigError, ConfigWarning, MoEConfig
from moeconf_kernels import build_moe_layer

BASE = {
    "num_layers": 2,
    "hidden_size": 16,
    "num_attention_heads": 2,
    "num_moe_experts": 4,
    "moe_ffn_hidden_size": 8,
    "moe_router_topk": 2,
    "add_bias_linear": False,
}
GATED = {"activation_func": "silu", "gated_linear_unit": True}
VARIANTS = {
    "gated": GATED | {"moe_grouped_gemm": True},
    "biases": {"add_bias_linear": True},
    "shared_experts": GATED
    | {"moe_shared_expert_intermediate_size": 12, "moe_shared_expert_gate": True},
    "expert_bias": {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True},
    "latent": GATED | {"moe_latent_size": 6, "moe_use_norm_before_up_proj": True},
    "quantile_balancing": {"moe_router_load_balancing_type": "quantile_balancing"},
    "hashed": {"moe_num_hash_layers": 1, "hash_moe_vocab_size": 10},
    "recomputing": GATED
    | {
        "moe_grouped_gemm": True,
        "recompute_granularity": "selective",
        "recompute_modules": ["moe_act"],
    },
}
# Only a pickle of the whole layer tells these from the variants above.
PICKLED_ONLY = {
    "own_activation": {"activation_func": torch.tanh},
    "triton": GATED | {"moe_grouped_gemm": True, "moe_backend": "triton"},
}
CACHED_FP8 = PICKLED_ONLY["triton"] | {
    "fp8": "e4m3",
    "fp8_recipe": "blockwise",
    "bf16": True,
    "params_dtype": "bfloat16",
    "hidden_size": 128,
    "moe_ffn_hidden_size": 128,
    "num_moe_experts": 2,
    "gated_linear_unit": False,
}


def build(values):
    return build_moe_layer(MoEConfig(**values), "cpu")


def documented_objects():
    """What the docs reach through a layer or an exception, by the docs' name for it."""
    layer = build(BASE | VARIANTS["gated"])
    return {
        "layer": layer,
        "layer.experts": layer.experts,
        "layer.groups": layer.groups,
        "layer.plan": layer.plan,
        "layer.statistics()": layer.statistics(),
        "layer.router(x)": layer.router(torch.zeros(1, BASE["hidden_size"])),
        "ConfigError": ConfigError([]),
        "ConfigWarning": ConfigWarning(None),
    }
