"""One layer's packed experts under LoRA, beside the same layer in bf16, on one GPU.

python -m benchmarks.packed [PART ...] [--format NAME ...] [--shape NAME ...] [--unsloth WHEEL]

docs/performance.md says what each contender is.
"""

import argparse
import dataclasses
import importlib
import math
from functools import cache, partial
from pathlib import Path
from statistics import geometric_mean
from unittest import mock

import torch
from torch import Tensor, nn

from benchmarks import lora
from benchmarks.contenders import Inputs, grouped_mm, make_inputs
from benchmarks.lora import MIB, SHAPES, Contender, Result
from benchmarks.measure import captured, milliseconds, parse_parts, print_header, print_row
from moeconf_kernels import Activation, PackedExperts, fused_experts, pack_experts
from moeconf_kernels.fused import decoding_ahead
from moeconf_kernels.fused.families import family_for
from moeconf_kernels.fused.routing import Routing
from moeconf_kernels.fused.scattered import AnyMatrices
from moeconf_kernels.fused.sort import sort_slots
from moeconf_kernels.packed import FORMATS
from moeconf_kernels.packed.weight import matrices_of

RANK = 16
Results = dict[str, dict[str, Result]]
"""By shape and contender."""


def decode_layer(packed: Inputs, into: Inputs) -> None:
    """With our own kernel. `dequantize` would make a contender needlessly slow."""
    routing = _every_expert(len(into.w1), into.w1.device)
    tables = routing.offsets, torch.empty_like(routing.offsets), torch.empty_like(routing.schedule)
    for weight, out in (packed.w1, into.w1), (packed.w2, into.w2):
        decoding_ahead.decode_into(out, matrices_of(weight, out.dtype), 0, *tables)


@cache
def _every_expert(experts: int, device: torch.device) -> Routing:
    return sort_slots(torch.arange(experts, device=device)[:, None], experts)


def pack_layer(inputs: Inputs, format: str) -> Inputs:
    """`inputs` get the decoded values, so that all contenders compute the same."""
    w1, w2 = (pack_experts(weight, format) for weight in (inputs.w1, inputs.w2))
    packed = dataclasses.replace(inputs, w1=w1, w2=w2)
    decode_layer(packed, into=inputs)
    return packed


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


def choice(args: argparse.Namespace) -> None:
    """fc1 on the Hopper kernels, with each of the two ways to decode."""
    shape = SHAPES[next(iter(args.shape))]
    columns = (f"{format}, inside / ahead" for format in args.format)
    print_header("fc1 in microseconds", "rows an expert", "bf16", *columns)
    for rows in 64, 256, 512, 1024, 2048:
        inputs = make_inputs(shape._replace(tokens=rows * shape.experts // shape.top_k))
        routing = sort_slots(inputs.expert_ids, shape.experts)
        steps = {"bf16": captured(partial(_fc1, inputs.x, inputs.w1, routing))}
        weights = {format: pack_experts(inputs.w1, format) for format in args.format}
        for format, packed in weights.items():
            weight = matrices_of(packed, packed.dtype)
            for way, many_rows in ("inside", math.inf), ("ahead", 0):
                with mock.patch.object(decoding_ahead, "MANY_ROWS", many_rows):
                    steps[format + way] = captured(partial(_fc1, inputs.x, weight, routing))
        us = {name: round(1e3 * ms) for name, ms in milliseconds(steps, each_ms=15).items()}
        print_row(
            [rows, us["bf16"], *(f"{us[f + 'inside']} / {us[f + 'ahead']}" for f in args.format)]
        )


def _fc1(x: Tensor, weight: AnyMatrices, routing: Routing) -> None:
    swiglu = Activation()
    family_for(weight, swiglu).gemm_activation(x, weight, None, routing, swiglu, keep=True)


PARTS = {"choice": choice, "forward": forward, "speed": speed}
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
