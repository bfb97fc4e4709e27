"""Whole models against `eager`."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from moeconf_kernels import Activation
from tests.hf.models import FAMILIES, assert_same, make_model, make_tokens, run_model

pytestmark = pytest.mark.triton


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_in_float32(family, device, calls):
    model, tokens = make_model(family, device), make_tokens(device)
    assert_same(run_model(model, "moeconf", tokens), run_model(model, "eager", tokens))
    assert [type(call["activation"]) for call in calls] == [Activation] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_in_bfloat16(family, device, calls):
    # In a model of one layer both runs route alike, since the router comes before the experts.
    model = make_model(family, device, layers=1, hidden=256, intermediate=128).bfloat16()
    tokens = make_tokens(device, batch=8, length=128)
    # A value that rounds to the other side of a clamp gains or loses its whole gradient.
    tolerance = 6e-2 if family == "gpt_oss" else 2.5e-2
    assert_same(run_model(model, "moeconf", tokens), run_model(model, "eager", tokens), tolerance)
    assert [call["w1"].dtype for call in calls] == [torch.bfloat16]


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant, device, calls):
    model, tokens = make_model("gpt_oss", device, layers=1), make_tokens(device)
    model.model.layers[0].mlp.experts.limit = 5.0 + reentrant  # first met inside the checkpoint
    expected = run_model(model, "eager", tokens)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(run_model(model.train(), "moeconf", tokens), expected)
    assert [call["activation"].clamp for call in calls] == [5.0 + reentrant] * 2


def test_a_checkpoint_stays_as_it_is(device, calls, tmp_path):
    model = make_model("mixtral", device, layers=1, implementation="eager")
    model.save_pretrained(tmp_path / "eager")
    loaded = AutoModelForCausalLM.from_pretrained(
        tmp_path / "eager", experts_implementation="moeconf"
    ).to(device)
    with torch.inference_mode():
        found, expected = ({"logits": each(make_tokens(device)).logits} for each in (loaded, model))
    assert_same(found, expected)
    assert len(calls) == 1

    loaded.save_pretrained(tmp_path / "moeconf")
    for name in ("model.safetensors", "config.json"):
        before, after = ((tmp_path / each / name).read_bytes() for each in ("eager", "moeconf"))
        assert before == after, name


def test_generation(device, calls):
    model = make_model("qwen3_moe", device, layers=1).eval()
    prompt = make_tokens(device, batch=1, length=4)
    found = model.generate(prompt, max_new_tokens=3, do_sample=False, use_cache=True)
    model.set_experts_implementation("eager")
    assert found.equal(model.generate(prompt, max_new_tokens=3, do_sample=False, use_cache=True))
    assert len(calls) == 3


def test_a_model_compiles_as_one_graph(device):
    model, tokens = make_model("qwen3_moe", device, layers=1), make_tokens(device)
    expected = run_model(model, "eager", tokens)
    model.compile(fullgraph=True, backend="aot_eager")
    assert_same(run_model(model, "moeconf", tokens), expected)
