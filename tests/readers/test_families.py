"""Each family against the model that transformers builds: its weights and its routing."""

import functools

import pytest
import torch

from moeconf import validate
from moeconf.readers.huggingface import experts
from moeconf.readers.huggingface.families import FAMILIES
from tests.readers.families import IN_TRANSFORMERS, sizes_alone, transformers_config

WITH_EXPERTS = [name for name in IN_TRANSFORMERS if experts.sizes in FAMILIES[name].parts]
MORE_IN_TRANSFORMERS = {
    # Norms over all heads at once, where Megatron shares one head's gains.
    "olmoe": 8 * (31 + 31) * 64,
    "minimax_m2": 8 * (31 + 7) * 128,
    # A second norm after attention and after the MLP.
    "glm4": 8 * 2 * 2048,
    # Six layers have twice the key heads and the only sinks, and all values are 64 narrower.
    "mimo_v2_flash": 2048 * (6 * 4 * (192 + 128) - 8 * (4 + 32) * 64) - 2 * 32,
    # A gate for each head.
    "step3p5": 8 * 2048 * 32,
    # The balancing bias, which is a frozen parameter here.
    "ernie4_5_moe": 7 * 32,
}


@functools.cache
def built(name):
    pytest.importorskip("transformers")
    from scripts.sweep_transformers import language_model

    values = sizes_alone(name) | {"mlp_only_layers": [2]}
    report = validate(values)
    if report.config.multi_latent_attention and name != "deepseek_v4":
        values["num_key_value_heads"] = values["num_attention_heads"]
    return report, language_model(transformers_config(values))


@pytest.mark.parametrize("name", IN_TRANSFORMERS)
def test_the_parameters_are_those_of_transformers(name):
    report, decoder = built(name)
    from scripts.sweep_transformers import parameter_counts

    ours, theirs = parameter_counts(report.values, decoder)
    assert theirs - ours == MORE_IN_TRANSFORMERS.get(name, 0)


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_the_same_layers_have_experts(name):
    report, decoder = built(name)
    pattern = report.config.moe_layer_freq
    if name == "nemotron_h":
        pattern = [symbol == "E" for symbol in report.config.hybrid_layer_pattern]
    theirs = [any("experts." in key for key in layer.state_dict()) for layer in decoder.layers]
    assert theirs == (pattern if isinstance(pattern, list) else [1] * 8)


class Routed(Exception):
    """Ends a block's forward pass where its experts would start."""


def their_routing(block, x):
    """Each token's weight on each expert."""

    def stop(_, args, kwargs):
        raise Routed(*args, *kwargs.values())

    if type(block).__name__ == "Llama4TextMoe":
        return block.router(x)[0]
    block.experts.register_forward_pre_hook(stop, with_kwargs=True)
    with pytest.raises(Routed) as routed:
        block(x[None])
    _, ids, weights = routed.value.args
    # MiniMax-M3 scales the experts' output, and the others their weights.
    scale = block.routed_scaling_factor if "MiniMaxM3" in type(block).__name__ else 1
    return torch.zeros(len(x), 32).scatter(1, ids, weights) * scale


@pytest.mark.usefixtures("megatron")
@pytest.mark.parametrize("name", WITH_EXPERTS)
@torch.no_grad()
def test_megatron_routes_as_transformers_does(name):
    from megatron.core.transformer.moe.moe_utils import topk_routing_with_score_function

    report, decoder = built(name)
    c, block = report.config, [m for m in decoder.modules() if hasattr(m, "experts")][-1]
    torch.manual_seed(0)
    state, bias = block.to_empty(device="cpu").state_dict(), None
    for key, tensor in state.items():
        if "e_score_correction_bias" in key:
            bias = tensor.uniform_(0, 0.1 * c.moe_router_enable_expert_bias)
        elif not key.startswith("experts."):
            tensor.normal_(std=0.02)
    router = block.gate if hasattr(block, "gate") else block.router
    x = torch.randn(16, 2048)
    ours, _ = topk_routing_with_score_function(
        torch.nn.functional.linear(x, router.weight, getattr(router, "bias", None)),
        c.moe_router_topk,
        use_pre_softmax=c.moe_router_pre_softmax,
        num_groups=c.moe_router_num_groups,
        group_topk=c.moe_router_group_topk,
        scaling_factor=c.moe_router_topk_scaling_factor,
        score_function=c.moe_router_score_function,
        expert_bias=bias if c.moe_router_enable_expert_bias else None,
    )
    assert c.moe_router_enable_expert_bias == (bias is not None and name != "ernie4_5_moe")
    torch.testing.assert_close(ours, their_routing(block, x))
