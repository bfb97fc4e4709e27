"""Check, on a GPU that is not there, that a shortcut hands the driver what Triton itself would.

The interpreter and the compiler cannot share a process, so a test starts this as a script.
"""

import weakref
from unittest import mock

import torch
import triton
from triton.backends.nvidia import driver as nvidia

from moeconf_kernels.fused import hardware, launching
from moeconf_kernels.fused.families import choose
from moeconf_kernels.fused.routing import empty_routing
from tests.fused.ahead_of_time import EXPERTS, GPUS, HIDDEN, TOP_K, WIDTH, AbsentDriver

TOKENS = 1024


def plain(value):
    if isinstance(value, list | tuple):
        return [*map(plain, value)]
    return value.data_ptr() if torch.is_tensor(value) else value


def main():
    def encode(*arguments):
        encodings.append(arguments[0])
        return str(arguments)

    def step(family, source, weight):
        """What the driver gets, less Triton's lazy description of the launch and its hooks."""
        family.wgrad(source, activated, routing, weight)
        kinds = triton.compiler.LazyDict, triton.knobs.HookChain
        return [None if isinstance(each, kinds) else each for each in launches.pop()]

    launches, encodings, driver = [], [], AbsentDriver(90)
    driver.launcher_cls, driver.utils = nvidia.CudaLauncher, mock.Mock()
    driver.utils.launch = lambda *arguments: launches.append(plain(arguments))
    driver.utils.fill_tma_descriptor = driver.utils.fill_tma_descriptor_tiled = encode
    driver.utils.load_binary.return_value = 1, 2, 168, 0, 1024
    driver.utils.get_device_properties.return_value = {"max_shared_mem": GPUS[90].shared_memory}
    nvidia.compile_module_from_src, nvidia.library_dirs = lambda **_: driver.utils, list  # for 3.6
    nvidia.ARG_CONSTEXPR, nvidia.ARG_KERNEL, nvidia.ARG_TUPLE = range(3)
    nvidia.PyKernelArg = lambda **parts: str(parts)
    triton.runtime.driver.set_active(driver)
    hardware.gpu_of, torch._C._cuda_getDevice = lambda device: GPUS[90], lambda: 0

    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16)

    routing = empty_routing(empty(TOKENS, TOP_K), EXPERTS)
    source, activated = empty(TOKENS, HIDDEN), empty(TOKENS * TOP_K, WIDTH)
    weights = [empty(EXPERTS, HIDDEN, WIDTH) for _ in range(2)]
    with mock.patch.dict("os.environ", MOECONF_KERNELS="portable"):
        families = [choose(weights[0]).family]
    for family in [*families, choose(weights[0]).family]:
        with mock.patch.object(launching, "_MAY_BYPASS", False):
            expected = [step(family, source, each) for each in weights]
        assert expected[0] != expected[1]
        for _ in range(3):
            encodings.clear()
            assert [step(family, source, each) for each in weights] == expected
        assert not encodings
    alive = [weakref.ref(each) for each in (*weights, source)]
    del source
    weights.clear()
    assert not any(each() is not None for each in alive)
    print(len(launching._shortcuts))


if __name__ == "__main__":
    main()
