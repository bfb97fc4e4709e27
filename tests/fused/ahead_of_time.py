"""Compile the kernels of a training step for a GPU that is not there.

The interpreter and the compiler cannot share a process, so the tests start this as a script. It
prints a JSON list with an object for each distinct kernel.
"""

import argparse
import json

import torch
import triton
from triton.backends.compiler import GPUTarget

from moeconf_kernels import Activation
from moeconf_kernels.fused import hardware
from moeconf_kernels.fused.direct import Operands, compile_ahead

GPUS = {
    80: hardware.Gpu((8, 0), 163 * 1024, 108),
    89: hardware.Gpu((8, 9), 99 * 1024, 128),
    90: hardware.Gpu((9, 0), 227 * 1024, 132),
    100: hardware.Gpu((10, 0), 227 * 1024, 148),
}
DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}
HIDDEN, WIDTH, EXPERTS, TOP_K = 2048, 768, 128, 8


class AbsentDriver:
    def __init__(self, generation):
        self.target = GPUTarget("cuda", generation, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_step(tokens, dtype):
    def trained(*shape):
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)

    x, weights = trained(tokens, HIDDEN), trained(tokens, TOP_K)
    w1, w2 = trained(EXPERTS, 2 * WIDTH, HIDDEN), trained(EXPERTS, HIDDEN, WIDTH)
    expert_ids = torch.empty(tokens, TOP_K, dtype=torch.int64, device="meta")
    compile_ahead(Operands(x, w1, None, w2, None, weights, expert_ids), Activation(), keep=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("generation", type=int, choices=GPUS)
    parser.add_argument("tokens", type=int, nargs="+")
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16")
    parser.add_argument("--list", action="store_true", help="list the kernels without compiling")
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
    for tokens in args.tokens:
        compile_step(tokens, DTYPES[args.dtype])
    print(json.dumps(list(kernels.values())))


if __name__ == "__main__":
    main()
