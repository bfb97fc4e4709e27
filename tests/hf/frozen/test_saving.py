"""A packed model is saved, copied and cast without a change to its bits."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from moeconf_kernels import FrozenExpertsConfig
from tests.hf.frozen.checkpoints import (
    EACH_FAMILY,
    FORMATS,
    HIDDEN,
    INTERMEDIATE,
    assert_same_values,
    bits_of,
    bytes_of,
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


def assert_same_model(found, expected):
    assert bits_of(found) == bits_of(expected)
    assert found.state_dict().keys() == expected.state_dict().keys()
    for name, tensor in found.state_dict().items():
        assert bytes_of(tensor) == bytes_of(expected.state_dict()[name]), name


def load_saved(folder):
    """With no word of the format or the implementation."""
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    assert model.config._experts_implementation == "moeconf"
    return model


@pytest.mark.parametrize(("family", "format"), EACH_FAMILY)
def test_a_packed_model_saves_and_loads_whole(family, format, device, tmp_path):
    model = load(save_float(tmp_path, family, torch.bfloat16), format, device_map=device)
    model.save_pretrained(tmp_path / "once", max_shard_size="10KB")
    assert len(list((tmp_path / "once").glob("*.safetensors"))) > 3
    load_saved(tmp_path / "once").save_pretrained(tmp_path / "twice")
    assert_same_model(load(tmp_path / "twice", format, config=model.config), model)


def test_an_mxfp4_checkpoint_keeps_every_tensor(device, tmp_path):
    load(save_mxfp4(tmp_path), "mxfp4", device_map=device).save_pretrained(tmp_path / "saved")
    saved = tensors_in(tmp_path / "saved")
    for key, tensor in tensors_in(tmp_path).items():
        assert (saved[key].dtype, saved[key].shape) == (tensor.dtype, tensor.shape)
        assert bytes_of(saved[key]) == bytes_of(tensor), key


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
@pytest.mark.parametrize("scales", [torch.float32, torch.bfloat16])
def test_an_fp8_checkpoint_keeps_every_bit(family, scales, device, tmp_path):
    model = load(save_fp8(tmp_path, family, scales), "fp8", device_map=device)
    model.save_pretrained(tmp_path / "once")
    load_saved(tmp_path / "once").save_pretrained(tmp_path / "twice")
    published, saved = tensors_in(tmp_path), tensors_in(tmp_path / "twice")

    for key, tensor in published.items():
        if "_proj" in key and ".experts." not in key:
            assert bytes_of(saved[key]) == bytes_of(tensor), key
    prefix = "model.layers.0.mlp.experts"
    for stacked, parts in ("gate_up_proj", ["gate_proj", "up_proj"]), ("down_proj", ["down_proj"]):
        for ours, theirs in ("blocks", "weight"), ("scales", "weight_scale_inv"):
            keys = [f"{prefix}.{expert}.{part}.{theirs}" for expert in range(4) for part in parts]
            expected = b"".join(bytes_of(published[key])[0] for key in keys)
            assert bytes_of(saved[f"{prefix}.{stacked}_{ours}"]) == [expected]
    assert_same_model(load_saved(tmp_path / "twice"), model)


def test_a_dense_fp8_weight_that_has_changed_is_saved_as_it_is(tmp_path):
    model = load(save_fp8(tmp_path), "fp8")
    model.model.layers[0].self_attn.q_proj.weight.data[0, 0] *= 1.02
    model.save_pretrained(tmp_path / "saved")
    saved = tensors_in(tmp_path / "saved")
    assert saved["model.layers.0.self_attn.q_proj.weight"].dtype == torch.bfloat16
    assert saved["model.layers.0.self_attn.k_proj.weight"].dtype == torch.float8_e4m3fn
    assert_same_model(load_saved(tmp_path / "saved"), model)


def test_a_fresh_process_needs_moeconf_and_says_so(tmp_path):
    load(save_fp8(tmp_path), "fp8").save_pretrained(tmp_path / "saved")
    code = f"""
import pickle, pytest
from transformers import AutoModelForCausalLM
path = {str(tmp_path / "saved")!r}
with pytest.raises(ValueError, match="moeconf"):
    AutoModelForCausalLM.from_pretrained(path)
with pytest.raises(RuntimeError, match="mismatch"):
    AutoModelForCausalLM.from_pretrained(path, experts_implementation="eager")
assert pickle.loads({pickle.dumps(FrozenExpertsConfig("fp8"))!r}).format == "fp8"  # it registers
model = AutoModelForCausalLM.from_pretrained(path)
assert model.model.layers[0].mlp.experts.gate_up_proj.parts == 2
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("format", "bytes_a_block", "byte", "scale", "values"),
    [
        ("nf4", 32, 0xF0, torch.tensor(3.0), (3, -3)),
        ("mxfp4", 16, 0x7A, torch.tensor(128, dtype=torch.uint8), (-2, 12)),
        ("fp8", None, 0x3C, torch.tensor(0.5), (0.75, 0.75)),
    ],
)
def test_version_1_as_the_manual_describes_it(format, bytes_a_block, byte, scale, values, tmp_path):
    """Users have stored this. Do not change it to pass a test."""
    tensors = tensors_in(save_float(tmp_path, save_original_format=False))
    shapes = {"gate_up_proj": (2 * INTERMEDIATE, HIDDEN), "down_proj": (HIDDEN, INTERMEDIATE)}
    for name, (rows, columns) in shapes.items():
        codes = torch.full((4, rows, columns), byte, dtype=torch.uint8)
        if bytes_a_block:
            codes = codes[..., ::2].unflatten(2, (-1, bytes_a_block)).contiguous()
            scales = scale.repeat(codes.shape[:3])
        else:
            codes = codes.view(torch.float8_e4m3fn)
            scales = scale.repeat(4, -(-rows // 128), -(-columns // 128))
        key, one_part = f"model.layers.0.mlp.experts.{name}", torch.ones(1, dtype=torch.uint8)
        tensors |= {key: one_part, f"{key}_blocks": codes, f"{key}_scales": scales}
    config = {"quant_method": "moeconf", "format": format, "version": 1}
    model = load_saved(rewrite(tmp_path, tensors, config))

    for weight in packed_weights(model).values():
        assert weight.dequantize().view(-1, 2).unique(dim=0).tolist() == [list(values)]
    model.save_pretrained(tmp_path / "saved")
    saved = tensors_in(tmp_path / "saved")
    assert {key: (each.dtype, each.shape, bytes_of(each)) for key, each in saved.items()} == {
        key: (each.dtype, each.shape, bytes_of(each)) for key, each in tensors.items()
    }
    assert model.config.to_dict()["quantization_config"] == config


def test_another_format_or_a_later_version(tmp_path):
    load(save_float(tmp_path), "nf4").save_pretrained(saved := tmp_path / "saved")
    with pytest.raises(ValueError, match="already in nf4"):
        load(saved, "fp8")
    edit_config(saved, quantization_config={"quant_method": "moeconf", "format": "x", "version": 2})
    with pytest.raises(ValueError, match=r"version 2 .* Upgrade moeconf"):
        load_saved(saved)


@pytest.mark.parametrize("format", FORMATS)
def test_casts_moves_and_copies_keep_the_bits(format, device, tmp_path):
    model = load(save_float(tmp_path, "gpt_oss"), format)
    expected = bits_of(model)
    for target in torch.bfloat16, device, torch.float16, "cpu", torch.float32:
        assert bits_of(model.to(target)) == expected
    assert {each.dtype for each in model.parameters()} == {torch.float32}
    with pytest.raises(ValueError, match="not supported for quantized model"):
        model.float()

    torch.save(model.state_dict(), state := io.BytesIO())
    twin = copy.deepcopy(model)
    assert bits_of(twin) == expected
    for weight in packed_weights(twin).values():
        weight.codes.zero_()
    assert bits_of(model) == expected
    twin.load_state_dict(torch.load(io.BytesIO(state.getvalue()), weights_only=True))
    twin.save_pretrained(tmp_path / "saved")
    assert bits_of(load_saved(tmp_path / "saved")) == expected


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_dequantized_model_is_an_ordinary_one(family, tmp_path):
    load(save_float(tmp_path, family), "nf4").dequantize().save_pretrained(tmp_path / "saved")
    assert tensors_in(tmp_path / "saved").keys() == tensors_in(tmp_path).keys()
    assert "moeconf" not in (tmp_path / "saved/config.json").read_text()
    assert_same_values(load_plain(tmp_path / "saved"), load_rounded(tmp_path, "nf4"))
