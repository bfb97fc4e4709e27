"""Keep chosen activations in host memory between the forward and the backward pass."""

import functools
from collections.abc import Callable, Collection

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from moeconf_kernels.layer.memory.saved_tensors import Restore, intercepting, same_view
from moeconf_kernels.layer.parallel.dispatch import Compute


class Offloader:
    """Serves one forward pass. Each storage is copied once, whoever saves a view of it."""

    def __init__(self, modules: Collection[str], min_elements: int) -> None:
        self._inputs, self._fc1_outputs = "expert_fc1" in modules, "moe_act" in modules
        self._min_elements = min_elements
        # Holding the tensor keeps its address from being used again while this is in use.
        self._copies: dict[int, tuple[Tensor, _HostCopy]] = {}

    def around_layer(self, x: Tensor) -> saved_tensors_hooks:
        """The router saves the experts' input too, so moving their copy alone frees nothing."""
        address = _address(x)  # the hooks outlive the pass, and must not hold x itself
        return self._hooks(lambda saved: self._inputs and _address(saved) == address)

    def around_experts(self, experts: Compute, fc1_size: int) -> Compute:
        def compute(x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
            address, input_size = _address(x), x.shape[1]

            def wanted(saved: Tensor) -> bool:
                if _address(saved) == address:
                    return self._inputs
                whole = saved if saved._base is None else saved._base
                if whole.dim() != 2 or not whole.is_floating_point():  # weights and tables
                    return False
                if isinstance(whole, nn.Parameter):  # an adapter, which would stay where it is
                    return False
                is_input, is_fc1_output = (whole.shape[1] == n for n in (input_size, fc1_size))
                return (self._inputs and is_input) or (self._fc1_outputs and is_fc1_output)

            with self._hooks(wanted):
                return experts(x, expert_ids, weights)

        return compute

    def release(self) -> None:
        """Let go of the device tensors. Autograd keeps the hooks alive, and this with them."""
        self._copies.clear()

    def _hooks(self, wanted: Callable[[Tensor], bool]) -> saved_tensors_hooks:
        def substitute(saved: Tensor) -> Restore | None:
            elements = saved.untyped_storage().nbytes() // saved.itemsize
            large = elements >= max(self._min_elements, 1)
            return self._offload(saved) if large and wanted(saved) else None

        return intercepting(substitute)

    def _offload(self, saved: Tensor) -> Restore:
        if _address(saved) not in self._copies:
            storage = saved.detach().new_empty(0).set_(saved.untyped_storage())
            self._copies[_address(saved)] = storage, _HostCopy(storage)
        _, copy = self._copies[_address(saved)]
        return same_view(saved, copy.fetch)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _HostCopy:
    """On CUDA the copy out runs beside the forward pass. The copy back waits to be needed."""

    def __init__(self, tensor: Tensor) -> None:
        self._device, self._arrived = tensor.device, None
        if not tensor.is_cuda:
            self._values = tensor.to("cpu", copy=True)
            return
        stream = _copy_stream(tensor.device)
        stream.wait_stream(torch.cuda.current_stream(tensor.device))
        self._values = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        with torch.cuda.stream(stream):
            self._values.copy_(tensor, non_blocking=True)
        tensor.record_stream(stream)
        self._arrived = stream.record_event()

    def fetch(self) -> Tensor:
        if self._arrived is not None:
            torch.cuda.current_stream(self._device).wait_event(self._arrived)
        self._values = self._values.to(self._device, non_blocking=True)
        return self._values


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
