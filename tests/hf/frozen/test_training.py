"""LoRA on packed experts, against PEFT's own sum on the decoded weights."""

import copy

import peft
import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from moeconf_kernels import FrozenExpertsConfig, PackedExperts
from moeconf_kernels.hf import forward
from moeconf_kernels.peft_lora import wrapper
from tests.hf.frozen.checkpoints import (
    EACH_FAMILY,
    bits_of,
    decode_fp8,
    load,
    load_plain,
    load_rounded,
    save_float,
    save_fp8,
    save_mxfp4,
)
from tests.hf.models import assert_same, make_tokens, one_warning
from tests.hf.test_lora import BOTH, lora, randomized, several_adapters
from tests.layer.worlds import local_world

pytestmark = pytest.mark.filterwarnings("error:moeconf leaves")


@pytest.fixture
def reference(monkeypatch):
    """What a machine without a GPU runs. It is much quicker than Triton's interpreter."""
    monkeypatch.setattr(forward, "why_not_fused", lambda device: "there is no GPU")
    with one_warning("plain torch for the packed experts: there is no GPU"):
        yield


@pytest.fixture
def models(tmp_path):
    return load(save_float(tmp_path), "nf4"), load_rounded(tmp_path, "nf4")


def adapted(model, config=None):
    return randomized(peft.get_peft_model(model, copy.deepcopy(config) or lora()))


def step(model):
    """The logits, and the gradients of all that trains."""
    model.zero_grad()
    tokens = make_tokens(next(model.parameters()).device, length=6)
    output = model(tokens, labels=tokens)
    output.loss.backward()
    trained = {name: each.grad for name, each in model.named_parameters() if each.requires_grad}
    assert all(gradient.any() for name, gradient in trained.items() if "lora_" in name)
    return {"logits": output.logits.detach(), **trained}


@pytest.mark.triton
@pytest.mark.filterwarnings("error:moeconf falls back")
@pytest.mark.parametrize(
    ("family", "format"),
    [
        ("gpt_oss", "mxfp4"),
        pytest.param("qwen3_moe", "nf4", marks=pytest.mark.gpu),
        pytest.param("deepseek_v3", "fp8", marks=pytest.mark.gpu),
    ],
)
def test_the_kernels_take_the_bits_and_the_adapters(family, format, device, calls, tmp_path):
    save_float(tmp_path, family, intermediate=64)
    model = adapted(load(tmp_path, format, device_map=device))
    assert_same(step(model), step(adapted(load_rounded(tmp_path, format, device_map=device))))
    (call,) = calls
    assert isinstance(call["w1"], PackedExperts)
    assert isinstance(call["w2"], PackedExperts)
    assert None not in (call["lora1"], call["lora2"])


@pytest.mark.gpu
def test_a_packed_model_compiles_as_one_graph(device, tmp_path):
    model = adapted(load(save_float(tmp_path, "gpt_oss"), "mxfp4", device_map=device))
    expected = step(model)
    model.compile(fullgraph=True, backend="aot_eager")
    assert_same(step(model), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("save", "format"), [(save_mxfp4, "mxfp4"), (save_fp8, "fp8")])
def test_a_published_checkpoint_in_bfloat16(save, format, device, calls, tmp_path):
    model = adapted(load(save(tmp_path), format, device_map=device))
    found = step(model)
    assert isinstance(calls[0]["w1"], PackedExperts)
    model.dequantize()
    assert_same(found, step(model), 3e-2)


@pytest.mark.parametrize(("family", "format"), EACH_FAMILY)
def test_every_family_without_a_gpu(family, format, reference, tmp_path):
    model = adapted(load(save_float(tmp_path, family), format))
    assert_same(step(model), step(adapted(load_rounded(tmp_path, format))))


def test_the_dense_layers_of_an_fp8_checkpoint_train(reference, tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["q_a_proj", "o_proj"], target_parameters=BOTH)
    model = load(save_fp8(tmp_path, "deepseek_v3"), "fp8", dtype=torch.float32)
    plain = load_plain(decode_fp8(tmp_path, tmp_path / "float"), dtype=torch.float32)
    assert_same(step(adapted(model, config)), step(adapted(plain, config)))


def test_without_adapters_all_but_the_experts_train(models, reference):
    assert_same(*map(step, models))


@pytest.mark.parametrize("reentrant", [False, True])
def test_prepared_for_kbit_training(reentrant, reference, tmp_path):
    model = load(save_float(tmp_path), "nf4", dtype=torch.bfloat16)
    expected = step(adapted(copy.deepcopy(model)).train())
    prepared = peft.prepare_model_for_kbit_training(model, True, {"use_reentrant": reentrant})
    assert prepared.is_gradient_checkpointing
    assert {each.dtype for each in prepared.parameters()} == {torch.bfloat16}
    prepared = adapted(prepared).train()
    assert {each.dtype for each in prepared.parameters() if each.requires_grad} == {torch.float32}
    assert_same(step(prepared), expected)


def test_casting_the_adapted_model(models, reference):
    model = adapted(models[0])
    expected = bits_of(model)
    assert bits_of(model.bfloat16().half().float()) == expected
    assert {each.dtype for each in model.parameters()} == {torch.float32}
    assert step(model)["logits"].isfinite().all()


def test_adapters_move_between_packed_and_plain_models(models, reference, tmp_path):
    model, plain = adapted(models[0]), models[1]
    expected = step(model)
    model.save_pretrained(adapter := tmp_path / "adapter")
    for base in plain, load(tmp_path, "nf4"):
        assert_same(
            step(peft.PeftModel.from_pretrained(base, adapter, is_trainable=True)), expected
        )


def test_transformers_own_adapter_methods(models, reference, tmp_path):
    for each in models:
        each.add_adapter(lora())
    found, expected = (step(randomized(each)) for each in models)
    assert_same(found, expected)
    models[0].save_pretrained(adapter := tmp_path / "adapter")
    tokens, config = make_tokens("cpu", length=6), FrozenExpertsConfig("nf4")
    loaded = AutoModelForCausalLM.from_pretrained(adapter, quantization_config=config)
    assert len(bits_of(loaded)) == 2
    assert_same({"logits": loaded(tokens).logits.detach()}, {"logits": expected["logits"]})


@several_adapters
def test_switched_disabled_and_several_adapters(models, reference):
    results = []
    for model in map(adapted, models):
        model.add_adapter("other", lora(r=2, lora_alpha=7))
        randomized(model).set_adapter("other")
        with model.disable_adapter():
            bare = {"logits": model(make_tokens("cpu")).logits}
        other = step(model)
        model.base_model.set_adapter(["default", "other"])
        results.append([bare, other, step(model)])
    for found, expected in zip(*results, strict=True):
        assert_same(found, expected)


def test_generate(models, reference):
    prompt = make_tokens("cpu", length=4)
    found, expected = (adapted(each).generate(prompt, max_new_tokens=6) for each in models)
    assert found.shape == (2, 10)
    assert torch.equal(found, expected)


def test_trainer_resumes_where_it_stopped(reference, tmp_path):
    data = [{"input_ids": row, "labels": row} for row in make_tokens("cpu", batch=8)]
    settings = TrainingArguments(
        tmp_path / "run",
        max_steps=4,
        save_steps=2,
        per_device_train_batch_size=2,
        learning_rate=1e-2,
        gradient_checkpointing=True,
        use_cpu=True,
        report_to="none",
    )
    save_mxfp4(tmp_path)
    straight, resumed = (peft.get_peft_model(load(tmp_path, "mxfp4"), lora()) for _ in range(2))
    bits = bits_of(straight)
    Trainer(straight, settings, train_dataset=data).train()
    Trainer(resumed, settings, train_dataset=data).train(str(tmp_path / "run/checkpoint-2"))
    assert bits_of(straight) == bits_of(resumed) == bits
    adapters = [peft.get_peft_model_state_dict(each) for each in (straight, resumed)]
    assert all(each.any() for each in adapters[0].values())
    torch.testing.assert_close(*adapters, rtol=0, atol=0)


def test_ddp_and_the_hooks_of_a_device_map(models, reference, tmp_path):
    model, plain = models
    add_hook_to_module(model.model.layers[0].mlp.experts, AlignDevicesHook("cpu"))
    expected = step(adapted(plain))
    with local_world(tmp_path):
        found = step(DistributedDataParallel(adapted(model)))
    assert_same({name.removeprefix("module."): each for name, each in found.items()}, expected)


@pytest.mark.parametrize("method", ["merge_and_unload", "merge_adapter"])
def test_merging_is_refused_before_any_layer_and_works_as_the_message_says(
    method, models, reference
):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=BOTH)
    model = adapted(models[0], config)
    expected = step(model)
    with pytest.raises(RuntimeError, match=r"cannot be merged .* model.dequantize\(\)"):
        getattr(model, method)()
    with pytest.raises(RuntimeError, match="cannot be merged"):
        model.base_model.model.model.layers[0].mlp.experts.merge()
    assert_same(step(model), expected)

    model.dequantize()
    merged = model.merge_and_unload()
    merged.set_experts_implementation("eager")
    logits = merged(make_tokens("cpu", length=6)).logits
    assert_same({"logits": logits}, {"logits": expected["logits"]})


def test_adapters_on_dense_layers_alone_merge(models, reference):
    model = adapted(models[0], peft.LoraConfig(r=2, target_modules=["q_proj"]))
    expected = step(model)["logits"]
    logits = model.merge_and_unload()(make_tokens("cpu", length=6)).logits
    assert_same({"logits": logits}, {"logits": expected})


def test_what_would_need_the_weights_is_refused_by_name(models, monkeypatch, tmp_path):
    model, tokens = models[0], make_tokens("cpu")
    with local_world(tmp_path), pytest.raises(RuntimeError, match=r"packed .* FSDP"):
        fully_shard(copy.deepcopy(model), mesh=init_device_mesh("cpu", (1,)))
    with pytest.raises(RuntimeError, match="packed experts are frozen"):
        model.requires_grad_(True)
    model.set_experts_implementation("grouped_mm")
    with pytest.raises(ValueError, match='"moeconf", not "grouped_mm"'):
        model(tokens)
    with pytest.raises(ValueError, match="use_dora"):
        adapted(copy.deepcopy(model), lora(use_dora=True))
    model = adapted(model)
    with pytest.raises(RuntimeError, match=r'packed .* experts_implementation is "grouped_mm"'):
        model(tokens)
    model.set_experts_implementation("moeconf")
    monkeypatch.setattr(wrapper, "is_known", lambda *_: False)
    with pytest.raises(RuntimeError, match=r"packed .* does not know this release of PEFT"):
        model(tokens)
