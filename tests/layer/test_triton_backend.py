"""The Triton backend against the torch backend: float32 when interpreted, bfloat16 on a GPU."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.layer import cases
from tests.layer.cases import FEATURES, assert_close, make_batch, make_layer, observed, step

pytestmark = pytest.mark.triton
ON_GPU = torch.cuda.is_available()
DTYPE, TOLERANCE = (torch.bfloat16, 3e-2) if ON_GPU else (torch.float32, 1e-5)
COMPILED = {
    "deepseek": cases.DEEPSEEK,
    "recomputed losses": cases.EVERY_LOSS | cases.recompute("moe"),
}


@pytest.fixture
def build(device):
    return partial(make_layer, cases.FEW_EXPERTS, {"bf16": ON_GPU}, device=device, backend="triton")


@pytest.fixture
def batch(device):
    return partial(make_batch, device=device, dtype=DTYPE)


@pytest.fixture
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("feature", FEATURES)
def test_matches_the_torch_backend(build, batch, feature):
    layer = build(FEATURES[feature])
    assert layer.plan.backend == "triton"
    expected = step(build(FEATURES[feature], backend="torch"), batch())
    assert_close(step(layer, batch()), expected, TOLERANCE)


def test_the_plan_names_the_kernel_family_and_why(build, monkeypatch):
    assert "kernels" not in build(backend="torch").plan.reasons
    monkeypatch.setenv("MOECONF_KERNELS", "portable")
    plan = build().plan
    assert plan.kernels == "portable"
    assert "\nkernels     portable (MOECONF_KERNELS=portable is set)\n" in str(plan)


def test_no_tokens_give_zero_gradients(build, batch):
    assert not any(value.any() for value in step(build(cases.DEEPSEEK), batch(seq=0)).values())


@pytest.mark.usefixtures("_fresh_compiler")
@pytest.mark.parametrize("case", COMPILED)
def test_compiles_whole_and_once_for_any_number_of_tokens(build, batch, case):
    eager, layer = build(COMPILED[case]), build(COMPILED[case])
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for seq, stance in (7, "default"), (10, "fail_on_recompile"):
        data = batch(seq=seq, masked=case == "deepseek")
        with torch.compiler.set_stance(stance):
            found = step(layer, data, compiled)
        assert_close(found, step(eager, data), TOLERANCE)
        for each in eager, layer:
            each.set_loss_scale(3.0)
    assert_close(observed(layer), observed(eager), TOLERANCE)


@pytest.mark.usefixtures("_fresh_compiler")
def test_a_compiled_layer_counts_once_under_checkpointing_and_not_under_no_grad(build, batch):
    layer = build()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    x = batch()[0].requires_grad_()
    for reentrant in False, True:
        checkpoint(compiled, x, use_reentrant=reentrant).sum().backward()
    with torch.no_grad():
        compiled(x)
    assert layer.statistics().tokens_per_expert.sum() == 2 * cases.SEQ * cases.BATCH * 2
