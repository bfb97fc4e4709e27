"""Run the launchers for a GPU that is not there: every kernel is compiled, and none is launched.

The interpreter and the compiler cannot share a process, so the tests start this as a script. It
prints one JSON object for each distinct kernel.
"""

import argparse
import json

import torch
import triton
from triton.backends.compiler import GPUTarget

from moeconf_kernels import Activation
from moeconf_kernels.fused import hardware, passes, sort

GPUS = {
    80: hardware.Gpu((8, 0), 163 * 1024, 108),
    89: hardware.Gpu((8, 9), 99 * 1024, 128),
    90: hardware.Gpu((9, 0), 227 * 1024, 132),
    100: hardware.Gpu((10, 0), 227 * 1024, 148),
}
DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}


class AbsentDriver:
    def __init__(self, generation):
        self.target = GPUTarget("cuda", generation, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def pretend(generation, compiles):
    """Returns the dictionary in which the kernels will be listed."""
    triton.runtime.driver.set_active(AbsentDriver(generation))
    hardware.gpu_of = lambda device: GPUS[generation]
    kernels, run = {}, triton.JITFunction.run

    def before_compiling(*, key, fn, **_):
        kernels[fn.name, key] = {"name": f"{fn.module}.{fn.name}"}
        return not compiles

    def compile_only(self, *args, **kwargs):
        known = len(kernels)
        kernel = run(self, *args, **kwargs | {"warmup": True})
        if compiles and len(kernels) > known:
            next(reversed(kernels.values()))["shared"] = kernel.metadata.shared

    triton.knobs.runtime.jit_cache_hook = before_compiling
    triton.JITFunction.run = compile_only
    return kernels


def step(tokens, dtype, hidden=2048, width=768, experts=128, top_k=8, router_dtype=torch.float32):
    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    activation = Activation()
    x, weights = empty(tokens, hidden), empty(tokens, top_k, dtype=router_dtype)
    w1, w2 = empty(experts, 2 * width, hidden), empty(experts, hidden, width)
    product, activated = empty(tokens * top_k, 2 * width), empty(tokens * top_k, width)
    routing = sort.sort_slots(empty(tokens, top_k, dtype=torch.int64), experts)
    passes.expand(x, w1, None, routing, activation, product, activated)
    passes.contract(activated, w2, None, weights, routing)
    wanted = [True, True, False, True]
    passes.contract_backward(x, product, w2, None, weights, routing, activation, wanted)
    passes.expand_backward(product, x, w1, routing, wanted[:3])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("generation", type=int, choices=GPUS)
    parser.add_argument("tokens", type=int, nargs="+")
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16")
    parser.add_argument("--list", action="store_true", help="list the kernels without compiling")
    args = parser.parse_args()
    kernels = pretend(args.generation, compiles=not args.list)
    for tokens in args.tokens:
        step(tokens, DTYPES[args.dtype])
    for kernel in kernels.values():
        print(json.dumps(kernel))


if __name__ == "__main__":
    main()
