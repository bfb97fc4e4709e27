"""Small checkpoints, laid out as models are published, and what they decode to."""

import itertools
import json

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM

from moeconf_kernels import FrozenExpertsConfig, PackedExperts, pack_experts
from tests.hf.models import FAMILIES, make_model

FORMATS = ("nf4", "mxfp4", "fp8")
EACH_FAMILY = list(zip(FAMILIES, itertools.cycle(FORMATS), strict=False))
HIDDEN, INTERMEDIATE = 64, 192
"""128 divides neither, so FP8 has partial blocks, and the up rows start in the middle of one."""


def save_float(
    folder, family="qwen3_moe", dtype=torch.float32, layers=1, intermediate=INTERMEDIATE, **options
):
    model = make_model(family, "cpu", layers, HIDDEN, intermediate, implementation="eager")
    model.to(dtype).save_pretrained(folder, **options)
    return folder


def save_mxfp4(folder):
    """gpt-oss, with random bits that no packing would choose."""
    tensors = tensors_in(save_float(folder, "gpt_oss", torch.bfloat16))
    for key in [key for key in tensors if key.endswith("_proj")]:
        experts, columns, rows = tensors.pop(key).shape
        shape = experts, rows, columns // 32
        tensors[f"{key}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.randint(120, 124, shape, dtype=torch.uint8)
    return rewrite(folder, tensors, {"quant_method": "mxfp4"})


def save_fp8(folder, family="qwen3_moe", scales=torch.float32, **options):
    """Every projection is in FP8, with random scales."""
    tensors = tensors_in(save_float(folder, family, torch.bfloat16, **options))
    for key, weight in list(tensors.items()):
        if "_proj" in key and "bias" not in key:
            *experts, rows, columns = weight.shape
            blocks = *experts, -(-rows // 128), -(-columns // 128)
            tensors[key] = (weight * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
            tensors[f"{key}_scale_inv"] = ((0.5 + torch.rand(blocks)) / 100).to(scales)
    return rewrite(folder, tensors, {"quant_method": "fp8", "weight_block_size": [128, 128]})


def decode_fp8(folder, into):
    """The same checkpoint in float32, by arithmetic that shares no code with moeconf's."""
    tensors = tensors_in(folder)
    for key in [key for key in tensors if key.endswith("_scale_inv")]:
        name = key.removesuffix("_scale_inv")
        rows, columns = (torch.arange(size) // 128 for size in tensors[name].shape[-2:])
        tensors[name] = tensors[name].float() * tensors.pop(key)[..., rows[:, None], columns]
    into.mkdir()
    (into / "config.json").write_text((folder / "config.json").read_text())
    return rewrite(into, tensors, quantization=None)


def tensors_in(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {key: tensor.clone() for file in files for key, tensor in load_file(file).items()}


def rewrite(folder, tensors, quantization=None):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return edit_config(folder, quantization_config=quantization)


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if value is not None or key not in changes}
    (folder / "config.json").write_text(json.dumps(kept))
    return folder


def load(folder, format, **options):
    options = {"experts_implementation": "moeconf", "attn_implementation": "eager"} | options
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=FrozenExpertsConfig(format), output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model


def load_plain(folder, **options):
    options = {"experts_implementation": "eager", "attn_implementation": "eager"} | options
    return AutoModelForCausalLM.from_pretrained(folder, **options)


def load_rounded(folder, format, **options):
    """A model without moeconf, whose experts have the values that packing gives."""
    model = load_plain(folder, **options)
    for module in model.modules():
        if hasattr(module, "is_transposed"):
            for name, weight in list(module.named_parameters()):
                if weight.dim() == 3:
                    matrices = weight.mT if module.is_transposed else weight
                    rounded = pack_experts(matrices, format).dequantize()
                    rounded = rounded.mT if module.is_transposed else rounded
                    setattr(module, name, nn.Parameter(rounded.contiguous(), requires_grad=False))
    return model


def packed_weights(model):
    weights = model.named_parameters()
    return {name: weight for name, weight in weights if isinstance(weight, PackedExperts)}


def assert_same_values(model, plain):
    expected = dict(plain.named_parameters())
    assert list(dict(model.named_parameters())) == list(expected)  # PEFT depends on the order
    for name, weight in model.named_parameters():
        values = weight.dequantize() if isinstance(weight, PackedExperts) else weight
        assert values.dtype == expected[name].dtype, name
        assert torch.equal(values.cpu(), expected[name].cpu()), name


def bits_of(model):
    return {
        name: (
            weight.format,
            weight.parts,
            weight.transposed,
            weight.scales.dtype,
            *bytes_of(weight),
        )
        for name, weight in packed_weights(model).items()
    }


def bytes_of(weight):
    tensors = (weight.codes, weight.scales) if isinstance(weight, PackedExperts) else (weight,)
    return [each.cpu().contiguous().view(torch.uint8).numpy().tobytes() for each in tensors]
