"""Compile the kernels of a training step for a GPU that is not there.

The interpreter and the compiler cannot share a process, so the tests start this as a script. It
prints a JSON list with an object for each distinct kernel.
"""

import argparse
import itertools
import json

import torch
import triton
from triton.backends.compiler import GPUTarget

from moeconf_kernels import Activation, pack_experts
from moeconf_kernels.fused import hardware, mlp, precisions, routed
from moeconf_kernels.fused.eager import compile_ahead
from moeconf_kernels.fused.families import choose
from moeconf_kernels.fused.fp8.families import family_for as fp8_family_for
from moeconf_kernels.fused.fp8.operands import empty_squares
from moeconf_kernels.fused.launching import rehearse
from moeconf_kernels.fused.passes import Linear, Operands, Wanted, wanted_for, weight_in_parts
from moeconf_kernels.fused.routing import empty_routing
from moeconf_kernels.fused.scattered import scattered
from moeconf_kernels.fused.sort import schedule_sorted

GPUS = {
    80: hardware.Gpu((8, 0), 163 * 1024, 108),
    89: hardware.Gpu((8, 9), 99 * 1024, 128),
    90: hardware.Gpu((9, 0), 227 * 1024, 132),
    100: hardware.Gpu((10, 0), 227 * 1024, 148),
    120: hardware.Gpu((12, 0), 99 * 1024, 170),
}
HIDDEN, WIDTH, EXPERTS, TOP_K = 2048, 768, 128, 8
VARIANTS = {
    "swiglu": {},
    "float32": {"dtype": torch.float32},
    "float16": {"dtype": torch.float16, "bias": True, "transposed": True},
    "gpt-oss": {
        "activation": Activation("quick_gelu", interleaved=True, clamp=7.0, linear_offset=1.0),
        "bias": True,
        "transposed": True,
    },
    "ungated": {"activation": Activation("gelu", gated=False), "bias": True},
    "lora": {"ranks": (16, 16)},
    "lora-wide": {"ranks": (128, 40), "transposed": True},
    "nf4": {"ranks": (16, 16), "formats": ("nf4", "nf4")},
    "mxfp4-fp8": {"formats": ("mxfp4", "fp8"), "dtype": torch.float16},
    "lora-float32": {"ranks": (128, 4), "dtype": torch.float32},
}
SWIGLU = Activation()


class AbsentDriver:
    def __init__(self, generation):
        self.target = GPUTarget("cuda", generation, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_step(
    tokens,
    dtype=torch.bfloat16,
    activation=SWIGLU,
    bias=False,
    transposed=False,
    ranks=(),
    formats=(),
):
    def empty(*shape):
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)

    def weight(columns, depth):
        return empty(EXPERTS, depth, columns).mT if transposed else empty(EXPERTS, columns, depth)

    x, weights = empty(tokens, HIDDEN), empty(tokens, TOP_K)
    w1, w2 = weight(2 * WIDTH if activation.gated else WIDTH, HIDDEN), weight(HIDDEN, WIDTH)
    b1, b2 = (empty(*w.shape[:2]) if bias else None for w in (w1, w2))
    expert_ids = torch.empty(tokens, TOP_K, dtype=torch.int64, device="meta")
    factors = []
    for rank, base in zip(ranks, (w1, w2), strict=False):  # as PEFT keeps them
        _, outputs, inputs = base.shape
        a, b = empty(EXPERTS, rank, inputs), empty(outputs, rank, EXPERTS).permute(2, 0, 1)
        factors += a.float(), b.float()
    if ranks:
        w1, w2 = w1.detach(), w2.detach()
    if formats:
        w1, w2 = pack_experts(w1, formats[0]), pack_experts(w2, formats[1])
    (w1, w2), scales, packings = zip(weight_in_parts(w1), weight_in_parts(w2), strict=True)
    operands = Operands(x, w1, b1, w2, b2, weights, *factors)
    operands = operands._replace(w1_scales=scales[0], w2_scales=scales[1])
    compile_routed(precisions.PLAIN, operands, expert_ids, activation, packings)


def compile_routed(precision, operands, expert_ids, activation, packings=(None, None)):
    both = routed.weights_of(operands, packings, operands.x.dtype)
    call = routed.call_for(precision, *both, activation, wanted_for(operands), packings=packings)
    compile_ahead(call, operands, expert_ids)


def compile_presorted_step(rows, dtype=torch.bfloat16, activation=SWIGLU, bias=False, **_):
    """With every kind of gradient: written, added in its own dtype, and added in float32."""

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    def linear(columns, depth, activation=None):
        weight = scattered([empty(columns, depth)] * EXPERTS)
        biases = empty(EXPERTS, columns) if bias else None
        return Linear(choose(weight, activation).family, weight, biases)

    def step():
        routing = schedule_sorted(empty(EXPERTS, dtype=torch.int64), rows, x.device)
        both_ways = fc1, fc2, routing, activation, Wanted(x=True, weights=True)
        y, kept = mlp.forward(x, probs, *both_ways)
        mlp.backward(y, kept, *both_ways, lambda _: (), deliver)

    def deliver(wgrad):
        wgrad.of_weight(empty(*fc2.weight.shape), False)
        for kind in dtype, torch.float32:
            wgrad.of_weight(scattered([empty(HIDDEN, WIDTH, dtype=kind)] * EXPERTS), True)
        if bias:
            wgrad.of_bias(scattered([empty(HIDDEN, dtype=torch.float32)] * EXPERTS), True)

    x, probs = empty(rows, HIDDEN), empty(rows, dtype=torch.float32)
    fc1 = linear(2 * WIDTH if activation.gated else WIDTH, HIDDEN, activation)
    fc2 = linear(HIDDEN, WIDTH)
    rehearse(step)


def compile_fp8_step(tokens, dtype=torch.bfloat16, activation=SWIGLU, bias=False, **_):
    """With a wgrad that adds in float32, as Megatron's do."""

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    columns = 2 * WIDTH if activation.gated else WIDTH
    w1, w2 = empty(EXPERTS, columns, HIDDEN), empty(EXPERTS, HIDDEN, WIDTH)
    b1, b2 = (empty(*w.shape[:2]) if bias else None for w in (w1, w2))
    tensors = empty(tokens, HIDDEN), w1, b1, w2, b2, empty(tokens, TOP_K)
    expert_ids = empty(tokens, TOP_K, dtype=torch.int64)
    operands = Operands(*(t if t is None else t.requires_grad_() for t in tensors))
    compile_routed(precisions.FP8, operands, expert_ids, activation)
    routing = empty_routing(expert_ids, EXPERTS)
    squares = empty_squares(routing, HIDDEN), empty_squares(routing, WIDTH)
    main_grad = scattered([empty(HIDDEN, WIDTH, dtype=torch.float32)] * EXPERTS)
    rehearse(lambda: fp8_family_for(w1.device).wgrad(*squares, routing, main_grad, True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("generation", type=int, choices=GPUS)
    parser.add_argument("tokens", type=int, nargs="+")
    parser.add_argument("--variant", nargs="+", choices=VARIANTS, default=["swiglu"])
    parser.add_argument("--list", action="store_true", help="list the kernels without compiling")
    parser.add_argument("--presorted", action="store_true", help="for rows that arrive sorted")
    parser.add_argument("--fp8", action="store_true", help="in blockwise FP8")
    args = parser.parse_args()
    kernels = {}

    def list_and_skip(*, key, fn, **_):
        kernels[fn.module, fn.name, key] = {"module": fn.module}
        return True

    def note(*, src, metadata, **_):
        kernels[metadata["hash"]] = {"module": src.fn.__module__, "shared": metadata["shared"]}

    triton.runtime.driver.set_active(AbsentDriver(args.generation))
    hardware.gpu_of = lambda device: GPUS[args.generation]
    triton.knobs.runtime.jit_cache_hook = list_and_skip if args.list else None
    triton.knobs.compilation.listener = note
    step = compile_presorted_step if args.presorted else compile_step
    for variant, tokens in itertools.product(args.variant, args.tokens):
        (compile_fp8_step if args.fp8 else step)(tokens, **VARIANTS[variant])
    print(json.dumps(list(kernels.values())))


if __name__ == "__main__":
    main()
