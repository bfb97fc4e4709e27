import pytest
import torch

from benchmarks.layer_memory import kept_bytes
from tests.layer import cases
from tests.layer.cases import assert_close, make_batch, make_layer, offload, recompute, step

TOKENS, TOP_K, HIDDEN, INTERMEDIATE, SHARED_INTERMEDIATE = 24, 2, 32, 48, 64
SIZES = {
    "moe_ffn_hidden_size": INTERMEDIATE,
    "moe_shared_expert_intermediate_size": SHARED_INTERMEDIATE,
}
INPUT = 4 * TOKENS * HIDDEN
FC1_OUTPUT = 4 * TOKENS * TOP_K * 2 * INTERMEDIATE
SHARED_FC1_OUTPUT = 4 * TOKENS * 2 * SHARED_INTERMEDIATE
OPTIONS = (
    recompute("moe"),
    offload("expert_fc1", "moe_act"),
    recompute("moe_act", "shared_experts") | offload("expert_fc1", "moe_act"),
)


@pytest.fixture(params=["torch", pytest.param("triton", marks=pytest.mark.triton)])
def build(request, device):
    return lambda *edits: make_layer(
        cases.FEW_EXPERTS, SIZES, *edits, device=device, backend=request.param
    )


def kept(layer):
    return kept_bytes(layer, make_batch(device=layer.router.weight.device)[0])


def test_results_stay_the_same(build, device):
    batch = make_batch(device=device)
    expected = step(build(), batch)
    for option in OPTIONS:
        assert_close(step(build(option), batch), expected, 1e-6)


def test_recomputing_the_layer_keeps_only_its_input(build):
    assert kept(build(recompute("moe"))) == (INPUT, 0)


def test_recomputing_the_activation_keeps_only_the_fc1_output(build):
    plain, layer = kept(build()), build(recompute("moe_act"))
    # SiLU of the gate, and its product with the linear half, which Triton never keeps.
    dropped = FC1_OUTPUT if layer.plan.backend == "torch" else 0
    assert kept(layer).device == plain.device - dropped


def test_recomputing_the_shared_experts_keeps_nothing_of_them(build):
    without = kept(build({"moe_shared_expert_intermediate_size": None}))
    assert kept(build()).device >= without.device + SHARED_FC1_OUTPUT
    assert kept(build(recompute("shared_experts"))) == without


def test_offloading_the_fc1_output(build):
    assert kept(build(offload("moe_act"))) == (kept(build()).device - FC1_OUTPUT, FC1_OUTPUT)


def test_offloading_the_input(build):
    layer = build(offload("expert_fc1"))
    # The torch backend also holds a row as wide as the input before and after each expert.
    moved = INPUT * (1 + 2 * TOP_K) if layer.plan.backend == "torch" else INPUT
    assert kept(layer) == (kept(build()).device - moved, moved)


def test_small_tensors_are_not_offloaded(build):
    edit = offload("expert_fc1", "moe_act") | {"min_offloaded_tensor_size": FC1_OUTPUT // 4}
    assert kept(build(edit)).host == FC1_OUTPUT


def test_an_fp32_router_keeps_no_upcast_copy_of_the_input():
    layer, saved = make_layer(cases.DEEPSEEK, {"bf16": True}), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        layer.router(make_batch(dtype=torch.bfloat16)[0])
    assert {tensor.dtype for tensor in saved if tensor.shape[-1:] == (HIDDEN,)} == {torch.bfloat16}
