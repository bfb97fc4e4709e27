"""The bridges that trainers load and export their weights with, around a registered model."""

import importlib.util

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.megatron_experts import bridges
from tests.megatron_experts.with_transformer_engine import (
    HIDDEN,
    VOCABULARY,
    assert_all_close,
    in_new_process,
    make_tokens,
)

pytestmark = pytest.mark.gpu
EXPERTS = 8


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A random Qwen3-MoE. It has one layer, so that no rounding in the experts can reroute."""
    config = transformers.Qwen3MoeConfig(
        vocab_size=VOCABULARY,
        hidden_size=HIDDEN,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        num_experts=EXPERTS,
        num_experts_per_tok=2,
        moe_intermediate_size=128,
        norm_topk_prob=True,
        initializer_range=0.06,
    )
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("qwen3-moe")
    transformers.Qwen3MoeForCausalLM(config).bfloat16().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=bridges.BRIDGES)
def trips(request, checkpoint, tmp_path_factory):
    if not importlib.util.find_spec(request.param):
        pytest.skip(f"needs {request.param.replace('.', '-').replace('_', '-')}")
    folder = tmp_path_factory.mktemp("world")
    in_new_process(bridges.round_trips, request.param, checkpoint, folder)
    return torch.load(folder / "round_trips", weights_only=False)


def experts_moved(trip, checkpoint):
    start = load_file(checkpoint / "model.safetensors")
    assert trip.weights.keys() == start.keys()
    moved = {name: trip.weights[name].float() - start[name] for name in start if "experts" in name}
    assert len(moved) == 3 * EXPERTS
    assert all(each.norm() > 0.01 * start[name].norm() for name, each in moved.items())
    return moved


def test_the_loaded_model_has_the_loss_of_transformers(trips, checkpoint):
    tokens = make_tokens(0).flatten(0, 1)
    model = transformers.Qwen3MoeForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    expected = model(tokens, labels=tokens).loss.item()
    assert [trip.loss for trip in trips.values()] == pytest.approx([expected] * 4, rel=2e-3)


def test_a_step_exports_the_weights_of_an_unregistered_run(trips, checkpoint):
    own, ours = trips[False, False], trips[False, True]
    assert (own.fused_layers, ours.fused_layers, ours.warnings) == ([0, 0], [1, 1], [])
    assert_all_close(ours.weights, own.weights, 2**-8)
    assert_all_close(experts_moved(ours, checkpoint), experts_moved(own, checkpoint), 3e-2)


def test_a_lora_reaches_the_experts(trips, checkpoint):
    own, ours = trips[True, False], trips[True, True]
    assert (own.fused_layers, ours.fused_layers, ours.warnings) == ([0, 0], [1, 1], [])
    assert_all_close(experts_moved(ours, checkpoint), experts_moved(own, checkpoint), 3e-2)
