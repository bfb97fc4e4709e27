"""Published models for transformers, at their real sizes and with random weights."""

from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from moeconf_kernels import PackedExperts, pack_experts
from moeconf_kernels.packed import FormatName

MODELS: dict[str, dict[str, Any]] = {
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "vocab_size": 151936,
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "max_position_embeddings": 40960,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    },
    "gpt-oss-120b": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 36,
        "vocab_size": 201088,
        "hidden_size": 2880,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "intermediate_size": 2880,
    },
}
TINY = {
    "vocab_size": 64,
    "hidden_size": 64,
    "head_dim": 8,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "intermediate_size": 64,
    "moe_intermediate_size": 64,
}
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def make_config(model: str, **changes: Any) -> Any:
    return AutoConfig.for_model(**MODELS[model] | changes, use_cache=False)


def with_random_bits(config: Any, format: FormatName, device: str) -> Any:
    """A model with packed experts, which never exist in bfloat16."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation="moeconf"
        )
    shapes = {}
    for name, weight in list(model.named_parameters()):
        if name.endswith(tuple(EXPERTS)):
            shapes[name], weight.data = weight.shape, weight.new_empty(0)
    model.to_empty(device=device).initialize_weights()
    for name, shape in shapes.items():
        prefix, _, attribute = name.rpartition(".")
        module = model.get_submodule(prefix)
        experts, rows, columns = shape
        if module.is_transposed:
            weight = _random_bits(format, experts, columns, rows, device).mT
        else:
            weight = _random_bits(format, experts, rows, columns, device)
        setattr(module, attribute, nn.Parameter(weight, requires_grad=False))
    return model


def _random_bits(
    format: FormatName, experts: int, rows: int, columns: int, device: str
) -> PackedExperts:
    """Random codes, with the scales of a newly initialized expert."""
    one = pack_experts(0.02 * torch.randn(1, rows, columns, device=device), format)
    codes = one.codes.new_empty(experts, *one.codes.shape[1:]).random_()
    if format == "fp8":
        codes &= 0xF7  # no NaN
    return PackedExperts(format, codes, one.scales.repeat(experts, 1, 1), torch.bfloat16)
