"""One layer's packed experts under LoRA, beside the same layer in bf16, on one GPU.

python -m benchmarks.packed [PART ...] [--format NAME ...] [--shape NAME ...] [--unsloth WHEEL]

docs/performance.md says what each contender is.
"""

import argparse
import dataclasses
import importlib
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from benchmarks import lora
from benchmarks.contenders import Inputs, grouped_mm, make_inputs
from benchmarks.lora import MIB, SHAPES, Contender, Result
from benchmarks.measure import captured, milliseconds, parse_parts, print_header, print_row
from moeconf_kernels import PackedExperts, fused_experts, pack_experts
from moeconf_kernels.fused.decoding import Coding, coding_of, decode, load_scales
from moeconf_kernels.packed import FORMATS
from moeconf_kernels.packed.weight import matrices_of

RANK = 16
GROUP, GROUPS = tl.constexpr(32), tl.constexpr(128)
Results = dict[str, dict[str, Result]]
"""By shape and contender."""


class Form(NamedTuple):
    coding: Coding


@triton.jit
def _decode_whole(codes: tl.tensor, scales: tl.tensor, out: tl.tensor, FORM: tl.constexpr) -> None:
    expert, group = tl.program_id(1), tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)[:, None]
    ACROSS: tl.constexpr = FORM.coding.columns // GROUP
    ITEMS: tl.constexpr = GROUP if FORM.coding.codes_per_byte == 1 else GROUP // 8
    row, block = group // ACROSS, group % ACROSS * GROUP // FORM.coding.block_columns
    exists = row < FORM.coding.rows
    group += expert.to(tl.int64) * FORM.coding.rows * ACROSS
    found = tl.load(codes + group * ITEMS + tl.arange(0, ITEMS), exists)
    values = decode(found, load_scales(scales, expert, row, block, exists, FORM), FORM, tl.bfloat16)
    tl.store(out + group * GROUP + tl.arange(0, GROUP), values.reshape(GROUPS, GROUP), exists)


def decode_layer(packed: Inputs, into: Inputs) -> None:
    """With the GEMMs' own device code. `dequantize` would make the contenders needlessly slow."""
    for weight, out in (packed.w1, into.w1), (packed.w2, into.w2):
        codes = weight.codes if weight.format == "fp8" else weight.codes.view(torch.int32)
        grid = triton.cdiv(out[0].numel(), GROUP.value * GROUPS.value), len(out)
        form = Form(coding_of(matrices_of(weight, out.dtype)))
        _decode_whole[grid](codes, weight.scales, out, form)


def pack_layer(inputs: Inputs, format: str) -> Inputs:
    """`inputs` get the decoded values, so that all contenders compute the same."""
    w1, w2 = (pack_experts(weight, format) for weight in (inputs.w1, inputs.w2))
    packed = dataclasses.replace(inputs, w1=w1, w2=w2)
    decode_layer(packed, into=inputs)
    return packed


def decoding_ahead(packed: Inputs, scratch: Inputs, factors: list[Tensor]) -> Contender:
    """The whole layer before each pass. A few experts at a time could only take longer."""
    plain = lora.direct(scratch, factors)

    def run(*inputs: Tensor) -> Tensor:
        decode_layer(packed, scratch)
        y = plain.experts(*inputs)
        y.register_hook(lambda _: decode_layer(packed, scratch))
        return y

    return Contender(run, factors)


def decoding_for_grouped_mm(packed: Inputs, scratch: Inputs) -> Contender:
    """To its advantage, it has no adapters, and keeps the decoded layer for the backward pass."""

    def run(x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        decode_layer(packed, scratch)
        return grouped_mm(x, scratch.w1.detach(), scratch.w2.detach(), expert_ids, weights)

    return Contender(run, [])


def factors_for(inputs: Inputs) -> list[Tensor]:
    return lora.through_peft(inputs, RANK, "grouped_mm").factors


def peak_mebibytes(contender: Contender, inputs: Inputs) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    contender.step(inputs)
    return (torch.cuda.max_memory_allocated() - before) / MIB


def speed(args: argparse.Namespace) -> None:
    results: dict[str, Results] = {format: {} for format in args.format}
    scratch = 0.0
    for name in args.shape:
        inputs = make_inputs(SHAPES[name])
        factors = factors_for(inputs)
        for format in args.format:
            packed = pack_layer(inputs, format)
            plain, ours = lora.direct(inputs, factors), lora.direct(packed, factors)
            contenders = {
                "bf16": plain,
                "packed": ours,
                "portable": lora.portable(ours),
                "decoding ahead": decoding_ahead(packed, inputs, factors),
                "`grouped_mm`": decoding_for_grouped_mm(packed, inputs),
            }
            results[format][name] = lora.measure(inputs, contenders, {})
            scratch = max(scratch, peak_mebibytes(ours, inputs) - peak_mebibytes(plain, inputs))
    print(f"\nA packed step's peak is at most {scratch:.0f} MiB above that in bf16.")
    if args.unsloth:
        _add_unsloth(results, args.unsloth)
    for format, rows in results.items():
        _print_times(format, rows)


def _add_unsloth(results: dict[str, Results], wheel: Path) -> None:
    with lora.unsloth_experts(wheel) as kind:
        patches = "unsloth_zoo.temporary_patches"
        importlib.import_module(f"{patches}.mxfp4").patch_peft_param_wrapper_mxfp4()
        importlib.import_module(
            f"{patches}.moe_utils_bnb4bit"
        ).patch_peft_param_wrapper_4bit_expert_shape()
        for format, rows in results.items():
            for name, row in rows.items():
                inputs = make_inputs(SHAPES[name])
                packed, layer = (
                    pack_layer(inputs, format),
                    lora.frozen_layer(inputs, "grouped_mm", kind),
                )
                _hand_to_unsloth(layer.experts, "gate_up_proj", packed.w1)
                _hand_to_unsloth(layer.experts, "down_proj", packed.w2)
                theirs = lora.with_adapters(layer, RANK, inputs.x.device)
                row |= lora.measure(inputs, {"Unsloth": theirs}, {})


def _hand_to_unsloth(experts: nn.Module, name: str, weight: PackedExperts) -> None:
    """The same bits, in the kind of parameter that it trains on."""
    if weight.format == "nf4":
        bitsandbytes = importlib.import_module("bitsandbytes.nn")
        options = {"requires_grad": False, "compress_statistics": False, "quant_type": "nf4"}
        parameter = bitsandbytes.Params4bit(getattr(experts, name).data, **options).to(
            weight.device
        )
        parameter._original_shape = weight.shape
    elif weight.format == "mxfp4":
        kind = importlib.import_module("unsloth_zoo.mxfp4_dequant").Mxfp4ExpertParam
        blocks = weight.codes.unflatten(2, (-1, 16))
        parameter = kind(blocks, mxfp4_scales=weight.scales, mxfp4_transposed=False)
    else:
        parameter = nn.Parameter(weight.codes.view(torch.float8_e4m3fn), requires_grad=False)
        setattr(experts, f"{name}_scale_inv", nn.Parameter(weight.scales, requires_grad=False))
        experts.block_size = [128, 128]
    setattr(experts, name, parameter)


def _print_times(format: str, rows: Results) -> None:
    names = list(next(iter(rows.values())))
    print_header(f"{format}, rank {RANK}, wall / GPU ms", "shape", *names)
    for shape, row in rows.items():
        print_row([shape, *(f"{each.wall:.2f} / {each.gpu:.2f}" for each in row.values())])
    means = []
    for name in names:
        wall = geometric_mean(row[name].wall / row["bf16"].wall for row in rows.values())
        gpu = geometric_mean(row[name].gpu / row["bf16"].gpu for row in rows.values())
        means.append(f"{wall:.2f} / {gpu:.2f}")
    print_row(["over bf16, geometric mean", *means])


def forward(args: argparse.Namespace) -> None:
    """Few tokens, as in generation. CUDA graphs leave the host's time out."""
    print_header(
        "Forward alone, without adapters, in microseconds", "shape", "tokens", "bf16", *args.format
    )
    for name in dict.fromkeys([next(iter(args.shape)), list(args.shape)[-1]]):
        inputs = make_inputs(SHAPES[name])
        layers = {"bf16": inputs} | {format: pack_layer(inputs, format) for format in args.format}
        for tokens in 1, 32, 512:
            steps = {
                each: captured(partial(_infer, layer, tokens)) for each, layer in layers.items()
            }
            times = milliseconds(steps, each_ms=20).values()
            print_row([name.partition(",")[0], tokens, *(round(1e3 * time) for time in times)])


@torch.no_grad()
def _infer(layer: Inputs, tokens: int) -> None:
    x, expert_ids, weights = (each[:tokens] for each in (layer.x, layer.expert_ids, layer.weights))
    fused_experts(x, layer.w1, layer.w2, expert_ids, weights)


PARTS = {"forward": forward, "speed": speed}
"""In this order, since Unsloth must come last."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--shape", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--unsloth", type=Path, metavar="WHEEL", help="unsloth-zoo's, as a peer")
    args = parse_parts(parser, PARTS)
    for name, part in PARTS.items():
        if name in args.parts:
            part(args)


if __name__ == "__main__":
    main()
