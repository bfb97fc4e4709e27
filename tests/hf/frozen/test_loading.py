"""`from_pretrained` with a `FrozenExpertsConfig`, against transformers' own loading."""

from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
from transformers import core_model_loading as loading

from moeconf_kernels import FrozenExpertsConfig
from moeconf_kernels.hf import forward
from moeconf_kernels.hf.frozen import experts, quantizer
from tests.hf.frozen.checkpoints import (
    EACH_FAMILY,
    HIDDEN,
    INTERMEDIATE,
    assert_same_values,
    bits_of,
    decode_fp8,
    edit_config,
    load,
    load_plain,
    load_rounded,
    packed_weights,
    rewrite,
    save_float,
    save_fp8,
    save_mxfp4,
    tensors_in,
)
from tests.hf.models import make_model

EXPERTS = "model.layers.0.mlp.experts"


@pytest.fixture(autouse=True)
def _several_pieces(monkeypatch):
    """Of the four experts, gate and up come one at a time, and down in pieces of three and one."""
    monkeypatch.setattr(experts, "_VALUES_AT_ONCE", 3 * HIDDEN * INTERMEDIATE)


@pytest.mark.parametrize(("family", "format"), EACH_FAMILY)
def test_the_experts_are_packed_and_the_rest_is_untouched(family, format, device, tmp_path):
    save_float(tmp_path, family, torch.bfloat16, layers=2, max_shard_size="100KB")
    model = load(tmp_path, format, device_map=device)
    assert len(packed_weights(model)) == 4
    assert {each.device.type for each in model.parameters()} == {device.type}
    assert dict(model.named_buffers()).keys() == dict(load_plain(tmp_path).named_buffers()).keys()
    assert_same_values(model, load_rounded(tmp_path, format, device_map=device))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_stacked_weights_and_another_dtype(dtype, tmp_path):
    save_float(tmp_path, save_original_format=False)
    assert f"{EXPERTS}.gate_up_proj" in tensors_in(tmp_path)
    model = load(tmp_path, "nf4", dtype=dtype)
    assert_same_values(model, load_rounded(tmp_path, "nf4", dtype=dtype))


def test_a_pickled_checkpoint(tmp_path):
    expected = bits_of(load(save_float(tmp_path), "nf4"))
    torch.save(tensors_in(tmp_path), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    assert bits_of(load(tmp_path, "nf4")) == expected


def test_a_base_model_and_a_key_mapping(tmp_path):
    expected = list(bits_of(load(save_float(tmp_path), "nf4")).values())
    base = AutoModel.from_pretrained(tmp_path, quantization_config=FrozenExpertsConfig("nf4"))
    assert list(bits_of(base).values()) == expected
    rewrite(tmp_path, {k.replace(".mlp.", ".ffn."): v for k, v in tensors_in(tmp_path).items()})
    renamed = load(tmp_path, "nf4", key_mapping={r"\.ffn\.": ".mlp."})
    assert list(bits_of(renamed).values()) == expected


@pytest.mark.parametrize("operation", ["transpose", "other"])
def test_weights_that_transformers_rearranges(operation, tmp_path, monkeypatch):
    """Qwen3-VL stores [experts, in, out]. Any other recipe runs on one whole weight at a time."""
    tensors = tensors_in(save_float(tmp_path, save_original_format=False))
    expected = bits_of(load(tmp_path, "nf4"))
    key = f"{EXPERTS}.gate_up_proj"
    steps = {
        "transpose": loading.Transpose(1, 2, check_dims=True),
        "other": loading.Transpose(0, 1),
    }
    step = steps[operation]
    rewrite(tmp_path, tensors | {key: tensors[key].transpose(step.dim0, step.dim1).contiguous()})
    rules = [loading.WeightConverter("experts.gate_up_proj", "experts.gate_up_proj", [step])]
    monkeypatch.setattr(
        transformers.modeling_utils, "get_model_conversion_mapping", lambda *_: rules
    )
    model = load(tmp_path, "nf4")
    assert bits_of(model) == expected
    model.save_pretrained(tmp_path / "packed")
    assert bits_of(load(tmp_path / "packed", "nf4")) == expected


def test_transformers_reads_no_expert_and_no_file_stays_mapped(tmp_path, monkeypatch):
    save_float(tmp_path, layers=2, max_shard_size="100KB")
    sizes, materialize = [], loading._materialize_copy

    def record(tensor, *args):
        sizes.append(tensor[...].numel())
        return materialize(tensor, *args)

    monkeypatch.setattr(loading, "_materialize_copy", record)
    model = load(tmp_path, "fp8", dtype=torch.bfloat16)
    packed = sum(each.numel() for each in packed_weights(model).values())
    assert sum(sizes) == model.num_parameters() - packed
    if (maps := Path("/proc/self/maps")).exists():
        assert str(tmp_path) not in maps.read_text()


def test_an_mxfp4_checkpoint_decodes_as_in_transformers(device, tmp_path):
    model = load(save_mxfp4(tmp_path), "mxfp4", device_map=device)
    assert len(packed_weights(model)) == 2
    decoded = transformers.Mxfp4Config(dequantize=True)
    assert_same_values(model, load_plain(tmp_path, quantization_config=decoded))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {"scales": torch.bfloat16}),
        ("qwen3_moe", {"save_original_format": False}),
        ("deepseek_v3", {}),
        ("gpt_oss", {}),
    ],
    ids=["qwen", "stacked", "deepseek", "transposed"],
)
def test_an_fp8_checkpoint(family, options, dtype, device, tmp_path):
    model = load(save_fp8(tmp_path, family, **options), "fp8", dtype=dtype, device_map=device)
    assert len(packed_weights(model)) == 2
    assert_same_values(model, load_plain(decode_fp8(tmp_path, tmp_path / "float"), dtype=dtype))


def test_the_implementation_may_be_left_out(tmp_path):
    config = FrozenExpertsConfig("nf4")
    model = AutoModelForCausalLM.from_pretrained(save_float(tmp_path), quantization_config=config)
    assert model.config._experts_implementation == "moeconf"


def test_a_device_map_counts_the_packed_size(tmp_path):
    size = int(load(save_float(tmp_path, layers=2), "nf4").get_memory_footprint())
    assert 3 * size < load_plain(tmp_path).get_memory_footprint()
    assert packed_weights(load(tmp_path, "nf4", device_map="auto", max_memory={"cpu": 2 * size}))
    with pytest.raises(ValueError, match="cannot offload"):
        load(tmp_path, "nf4", device_map="auto", max_memory={"cpu": size // 2})


def test_an_unknown_format():
    with pytest.raises(ValueError, match="'nf4', 'mxfp4', 'fp8', not 'int4'"):
        FrozenExpertsConfig("int4")


@pytest.mark.parametrize("declared", [True, False], ids=["in its config", "in its tensors alone"])
@pytest.mark.parametrize(("save", "own"), [(save_mxfp4, "mxfp4"), (save_fp8, "fp8")])
def test_another_format_than_the_checkpoints(save, own, declared, tmp_path):
    save(tmp_path)
    if not declared:
        edit_config(tmp_path, quantization_config=None)
    with pytest.raises(ValueError, match=rf'already in {own}.*FrozenExpertsConfig\("{own}"\)'):
        load(tmp_path, "nf4")


@pytest.mark.parametrize(
    ("quantization", "cause"),
    [
        ({"quant_method": "gptq", "bits": 4}, "quantized with gptq"),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, r"weight_block_size=\[1, 32\]"),
        ({"quant_method": "fp8", "weight_block_size": None}, "weight_block_size=None"),
    ],
)
def test_other_quantizations(quantization, cause, tmp_path):
    edit_config(save_float(tmp_path), quantization_config=quantization)
    with pytest.raises(ValueError, match=cause):
        load(tmp_path, "fp8")


def spoil(tensor, value):
    tensor.view(-1)[-1] = value


@pytest.mark.parametrize(
    ("save", "format", "key", "value", "message"),
    [
        (save_float, "nf4", "3.down_proj.weight", torch.nan, "down_proj: expert 3 .* not finite"),
        (save_float, "fp8", "2.up_proj.weight", -torch.inf, "gate_up_proj: expert 2 .* not finite"),
        (save_mxfp4, "mxfp4", "down_proj_scales", 255, "down_proj: expert 3 .* not finite"),
        (save_fp8, "fp8", "1.gate_proj.weight", torch.nan, "gate_up_proj: expert 1 .* not finite"),
    ],
)
def test_weights_that_are_not_finite(save, format, key, value, message, tmp_path):
    tensors = tensors_in(save(tmp_path))
    spoil(tensors[f"{EXPERTS}.{key}"], value)
    with pytest.raises(ValueError, match=f"{EXPERTS}.{message}"):
        load(rewrite(tmp_path, tensors), format)


@pytest.mark.parametrize(
    ("save", "format", "lost", "message"),
    [
        (save_float, "nf4", "experts.2.up_proj", "gate_up_proj needs 4 tensors .* has 3"),
        (save_float, "nf4", "up_proj", r"gate_up_proj needs tensors like .*\*.up_proj"),
        (save_float, "nf4", "down_proj", f"no tensors for {EXPERTS}.down_proj"),
        (save_mxfp4, "mxfp4", "down_proj_scales", f"no {EXPERTS}.down_proj_scales"),
        (save_fp8, "fp8", "1.up_proj.weight_scale", "1.up_proj.weight is in FP8, but .* has no"),
        (save_fp8, "fp8", "q_proj.weight_scale", "q_proj.weight is in FP8, but .* has no"),
    ],
)
def test_missing_tensors_are_never_random(save, format, lost, message, tmp_path):
    tensors = {key: each for key, each in tensors_in(save(tmp_path)).items() if lost not in key}
    with pytest.raises(ValueError, match=message):
        load(rewrite(tmp_path, tensors), format)


@pytest.mark.parametrize(
    ("save", "format", "cut"),
    [
        (save_float, "nf4", ["1.up_proj.weight"]),
        (save_fp8, "fp8", ["1.up_proj.weight_scale_inv"]),
        (save_mxfp4, "mxfp4", ["down_proj_blocks", "down_proj_scales"]),
    ],
)
def test_tensors_of_the_wrong_size(save, format, cut, tmp_path):
    tensors = tensors_in(save(tmp_path))
    tensors |= {f"{EXPERTS}.{key}": tensors[f"{EXPERTS}.{key}"][1:] for key in cut}
    with pytest.raises(ValueError, match=f"{EXPERTS}.{cut[0]} has shape .* but the model needs"):
        load(rewrite(tmp_path, tensors), format)


def test_a_dense_weight_of_the_wrong_size(tmp_path):
    with pytest.raises((ValueError, RuntimeError), match=r"embed_tokens\.weight has|mismatch"):
        load(edit_config(save_float(tmp_path), vocab_size=100), "nf4")


def test_a_dense_weight_in_mxfp4(tmp_path):
    tensors, key = tensors_in(save_mxfp4(tmp_path)), "model.layers.0.self_attn.q_proj.weight"
    tensors[f"{key}_blocks"] = tensors.pop(key).to(torch.uint8)
    with pytest.raises(ValueError, match=f"{key} is in MXFP4"):
        load(rewrite(tmp_path, tensors), "mxfp4")


def test_experts_that_hold_integers(tmp_path):
    tensors = tensors_in(save_float(tmp_path))
    key = f"{EXPERTS}.0.down_proj.weight"
    with pytest.raises(ValueError, match=f"{key} holds torch.int8"):
        load(rewrite(tmp_path, tensors | {key: tensors[key].to(torch.int8)}), "nf4")


def test_a_size_that_the_blocks_do_not_divide(tmp_path):
    make_model("qwen3_moe", "cpu", 1, hidden=64, intermediate=96).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"{EXPERTS}.down_proj: nf4 .* 64, which 96 is not"):
        load(tmp_path, "nf4")


def test_a_model_without_stacked_experts(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 8, "num_hidden_layers": 1}
    AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **sizes)).save_pretrained(
        tmp_path
    )
    with pytest.raises(ValueError, match="LlamaForCausalLM has no experts"):
        load(tmp_path, "nf4")


def test_what_else_is_refused_by_name(tmp_path, monkeypatch):
    plain = load_plain(save_float(tmp_path))
    with pytest.raises(ValueError, match='need experts_implementation="moeconf", not "eager"'):
        load(tmp_path, "nf4", experts_implementation="eager")
    with pytest.raises(ValueError, match=r"gate_up_proj: .* not torch\.float64"):
        load(tmp_path, "nf4", dtype=torch.float64)
    with pytest.raises(ValueError, match="cannot load from a state_dict"):
        type(plain).from_pretrained(
            None,
            config=plain.config,
            state_dict=plain.state_dict(),
            quantization_config=FrozenExpertsConfig("nf4"),
        )
    with monkeypatch.context() as patch:
        patch.setattr(forward, "_OTHER_FEATURES", {"has_gate": False})
        with pytest.raises(ValueError, match="the kernels do not implement has_gate"):
            load(tmp_path, "nf4")
    monkeypatch.setattr(quantizer, "is_fsdp_enabled", lambda: True)
    with pytest.raises(ValueError, match="does not work with FSDP"):
        load(tmp_path, "nf4")
