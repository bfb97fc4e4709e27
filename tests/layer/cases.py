"""The features that the tests go through, and how one step of a layer is run and compared."""

import warnings

import torch

from moeconf import ConfigWarning, MoEConfig
from moeconf.rules import all_rules
from moeconf.rules.declare import MEGATRON_STACK
from moeconf_kernels.layer import build_moe_layer

SEQ, BATCH, HIDDEN, VOCAB = 8, 3, 32, 50

# Weights this large push the activations into their clamps, and losses this heavy show in the
# router's gradient.
BASE = {
    "num_layers": 2,
    "hidden_size": HIDDEN,
    "num_attention_heads": 4,
    "num_moe_experts": 8,
    "moe_ffn_hidden_size": 16,
    "moe_router_topk": 2,
    "activation_func": "silu",
    "gated_linear_unit": True,
    "add_bias_linear": False,
    "init_method_std": 0.25,
    "moe_aux_loss_coeff": 2.0,
    "moe_token_dispatcher_type": "alltoall",
}


def balancing(kind, coefficient=2.0):
    return {"moe_router_load_balancing_type": kind, "moe_aux_loss_coeff": coefficient}


def recompute(*modules):
    return {"recompute_granularity": "selective", "recompute_modules": list(modules)}


def offload(*modules):
    return {
        "fine_grained_activation_offloading": True,
        "offload_modules": list(modules),
        "min_offloaded_tensor_size": 0,
    }


SIGMOID = {"moe_router_score_function": "sigmoid"}
SQRTSOFTPLUS = {"moe_router_score_function": "sqrtsoftplus"}
PRE_SOFTMAX = {"moe_router_pre_softmax": True}
TOP_1 = {"moe_router_topk": 1}
BIASED = SIGMOID | {"moe_router_enable_expert_bias": True, "moe_router_bias_update_rate": 0.1}
GROUPED = {
    "num_moe_experts": 8,
    "moe_router_num_groups": 4,
    "moe_router_group_topk": 2,
    "moe_router_topk": 4,
}
EVERY_LOSS = balancing(["aux_loss", "seq_aux_loss", "global_aux_loss"], [1.0, 2.0, 3.0]) | {
    "moe_z_loss_coeff": 0.5
}
QUANTILES = balancing("quantile_balancing", 0.0)
CAPACITY = {"moe_expert_capacity_factor": 0.75}
PADDED = {"moe_expert_capacity_factor": 1.0, "moe_pad_expert_input_to_capacity": True}
BY_POSITION = {"moe_token_drop_policy": "position"}
HASHED = {"moe_num_hash_layers": 1, "hash_moe_vocab_size": VOCAB}
UNGATED = {"gated_linear_unit": False}
SHARED = {"moe_shared_expert_intermediate_size": 16}
GATED_SHARED = SHARED | {"moe_shared_expert_gate": True}
LATENT = {"moe_latent_size": 16}
LATENT_NORM = LATENT | {"moe_use_norm_before_up_proj": True}
DEEPSEEK = (
    BIASED
    | GROUPED
    | SHARED
    | balancing("seq_aux_loss")
    | {"moe_router_topk_scaling_factor": 2.5, "moe_router_dtype": "fp32"}
)

ROUTER_FEATURES = {
    "softmax": {},
    "pre-softmax": PRE_SOFTMAX,
    "pre-softmax top-1": PRE_SOFTMAX | TOP_1,
    "every expert": {"moe_router_topk": 8, "num_moe_experts": 8},
    "sigmoid": SIGMOID,
    "sigmoid top-1": SIGMOID | TOP_1,
    "sqrtsoftplus": SQRTSOFTPLUS,
    "scaling factor": PRE_SOFTMAX | {"moe_router_topk_scaling_factor": 2.5},
    "groups": GROUPED,
    "groups before softmax": GROUPED
    | PRE_SOFTMAX
    | {"moe_router_num_groups": 2, "moe_router_group_topk": 1, "moe_router_topk": 3},
    "fp32 router": {"moe_router_dtype": "fp32"},
    "fp64 router": {"moe_router_dtype": "fp64", "moe_z_loss_coeff": 0.5},
    "expert bias": BIASED,
    "expert bias on sqrtsoftplus": BIASED | SQRTSOFTPLUS,
    "no balancing": balancing("none", 0.0),
    "seq_aux_loss": balancing("seq_aux_loss"),
    "global_aux_loss": balancing("global_aux_loss"),
    "every loss": EVERY_LOSS,
    "per-token losses": EVERY_LOSS | {"calculate_per_token_loss": True},
    "z-loss": balancing("none", 0.0) | {"moe_z_loss_coeff": 0.5},
    "sinkhorn": balancing("sinkhorn", 0.0),
    "sinkhorn top-1": balancing("sinkhorn", 0.0) | TOP_1,
    "quantile balancing": QUANTILES,
    "quantile balancing with memory": QUANTILES
    | SIGMOID
    | {"moe_router_quantile_balancing_ema": 0.7},
    "jitter": {"moe_input_jitter_eps": 0.3},
    "drop by probability": CAPACITY,
    "drop by position": CAPACITY | BY_POSITION,
    "drop with expert bias": CAPACITY | BIASED,
    "ample capacity": {"moe_expert_capacity_factor": 5.0},
    "pad to capacity": PADDED,
    "pad by position with expert bias": PADDED | BY_POSITION | BIASED,
    "hash": HASHED,
    "hash with sqrtsoftplus": HASHED | BIASED | SQRTSOFTPLUS | {"moe_z_loss_coeff": 0.5},
    "forced balance": {"moe_router_force_load_balancing": True},
    "forced hash": HASHED | {"moe_router_force_load_balancing": True},
    "forced skew": {"moe_router_force_biased": 1.0},
    "deepseek": DEEPSEEK,
}
_ACTIVATIONS = ("silu", "gelu", "relu", "squared_relu", "quick_gelu")
EXPERT_FEATURES = {
    **{f"gated {name}": {"activation_func": name} for name in _ACTIVATIONS[1:]},
    **{f"plain {name}": UNGATED | {"activation_func": name} for name in _ACTIVATIONS},
    "clamp": {"activation_func_clamp_value": 1.0},
    "tanh clamp": {"activation_func_tanh_clamp_scale": 1.5},
    "tanh clamps and offset": {
        "activation_func_tanh_clamp_scale": 1.5,
        "activation_func_tanh_clamp_scale_linear": 0.8,
        "glu_linear_offset": 0.5,
    },
    "plain tanh clamp": UNGATED
    | {"activation_func": "squared_relu", "activation_func_tanh_clamp_scale": 1.5},
    "own activation": {
        "activation_func": torch.tanh,
        "activation_func_clamp_value": 1.0,
        "glu_linear_offset": 0.5,
    },
    "own plain activation": UNGATED
    | {"activation_func": torch.sin, "activation_func_tanh_clamp_scale": 1.5},
    "biases": {"add_bias_linear": True},
    "gpt-oss": {
        "add_bias_linear": True,
        "activation_func": "quick_gelu",
        "activation_func_clamp_value": 1.0,
        "glu_linear_offset": 1.0,
        "moe_router_dtype": "fp32",
    },
    "probabilities on the input": SIGMOID | TOP_1 | {"moe_apply_probs_on_input": True},
    "probabilities on the input, biases": SIGMOID
    | TOP_1
    | CAPACITY
    | {"moe_apply_probs_on_input": True, "add_bias_linear": True},
    "shared": SHARED,
    "gated shared": GATED_SHARED,
    "latent": LATENT | SHARED,
    "latent LayerNorm": LATENT_NORM | {"add_bias_linear": True},
    "latent RMSNorm": LATENT_NORM
    | {"normalization": "RMSNorm", "layernorm_zero_centered_gamma": True},
}
FEATURES = ROUTER_FEATURES | EXPERT_FEATURES
FP8 = {"fp8": "e4m3", "fp8_recipe": "blockwise", "hidden_size": 128, "moe_ffn_hidden_size": 128}
FEW_EXPERTS = {"num_moe_experts": 4}
"""Triton's interpreter takes time by the expert."""


def make_config(*edits, **more):
    values = BASE | {
        "ignored_rules": [c for c, r in all_rules().items() if MEGATRON_STACK in r.tags]
    }
    for edit in (*edits, more):
        values |= edit
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConfigWarning)
        return MoEConfig(**values)


def make_layer(*edits, device="cpu", backend="torch", **arguments):
    """A seeded layer in which no bias, gain or table is at its trivial first value."""
    config = make_config({"moe_backend": backend, "moe_grouped_gemm": True}, *edits)
    torch.manual_seed(0)
    layer = build_moe_layer(config, device, **arguments)
    with torch.no_grad():
        for name, tensor in (*layer.named_parameters(), *layer.named_buffers()):
            if name.endswith("tid2eid"):
                tensor.copy_(
                    torch.rand(VOCAB, config.num_moe_experts).argsort()[:, : tensor.shape[1]]
                )
            elif tensor.dim() == 1 or name.endswith(("b1", "b2")):
                tensor += 0.2 * torch.randn(tensor.shape).to(tensor)
    return layer


def make_batch(seed=0, device="cpu", dtype=torch.float32, masked=False, seq=SEQ, hidden=HIDDEN):
    generator = torch.Generator().manual_seed(seed)
    x, grad = torch.randn(2, seq, BATCH, hidden, generator=generator).to(device, dtype)
    extras = {"input_ids": torch.randint(VOCAB, (BATCH, seq), generator=generator).to(device)}
    if masked:  # 7 tokens in all, which the batch size does not divide
        lengths = torch.tensor([[seq], [seq - 2], [seq - 5]])
        extras["padding_mask"] = (torch.arange(seq) >= lengths).to(device)
    return x, grad, extras


def adapt(model, targets=("experts.w1", "experts.w2")):
    """With PEFT's adapters, none of whose factors is zero."""
    import peft

    config = peft.LoraConfig(
        r=3, lora_alpha=5, target_modules=[], target_parameters=targets, init_lora_weights=False
    )
    return peft.get_peft_model(model, config)


def step(layer, batch, call=None):
    """The output and every gradient of one forward and backward pass."""
    x, grad, extras = batch
    x = x.detach().clone().requires_grad_()
    layer.zero_grad()
    torch.manual_seed(1)
    y = (layer if call is None else call)(x, **extras)
    y.backward(grad)
    return {"y": y.detach(), "x": x.grad} | {n: p.grad for n, p in layer.named_parameters()}


def observed(layer):
    statistics = layer.statistics()
    return statistics.losses | {"tokens": statistics.tokens_per_expert}


def relative_error(found, expected):
    found, expected = found.double(), expected.double()
    return float((found - expected).norm() / expected.norm().clamp(min=1e-12))


def assert_close(found, expected, tolerance=1e-5):
    assert found.keys() == expected.keys()
    assert all(found[name].shape == expected[name].shape for name in found)
    errors = {name: relative_error(found[name], expected[name]) for name in found}
    assert all(error <= tolerance for error in errors.values()), errors
