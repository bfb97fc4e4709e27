"""Repeating a pass without the Python that chose its launches.

On a short batch, the launchers take longer than the kernels. Yet they decide from layouts alone, so
for the same layouts they allocate the same tensors and launch the same kernels. A pass that keeps
coming is therefore recorded while it runs, and from then on only its allocations and launches are
repeated. Unlike a CUDA graph, a recording holds no memory and serves tensors at any address.

A pass that has torch compute or copy anything is not recorded, and always runs as it is written.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from moeconf_kernels.fused import hardware, launching
from moeconf_kernels.fused.launching import Shortcut
from moeconf_kernels.fused.portable.tiles import allows_tf32
from moeconf_kernels.fused.tma import ALIGNMENT, Bound, View, bind

PLAIN_RUNS = 3
"""Before a recording, which costs a few. Under expert parallelism, few token counts ever return."""
_MOST_KINDS = 1024
_ALLOCATIONS = {
    torch.ops.aten.empty,
    torch.ops.aten.empty_like,
    torch.ops.aten.empty_strided,
    torch.ops.aten.new_empty,
    torch.ops.aten.new_empty_strided,
}

Tensors: TypeAlias = list[Any]
"""Each is a tensor or None."""
_Layout: TypeAlias = tuple[Sequence[int], Sequence[int], torch.dtype]
_Settings = TypeVar("_Settings", bound=Hashable)

_runs: Counter[Hashable] = Counter()
_recordings: dict[Hashable, "_Recording | None"] = {}


def run(
    function: Callable[[_Settings, Tensors], Tensors],
    settings: _Settings,
    tensors: Tensors,
    device: torch.device,
    dtype: torch.dtype,
) -> Tensors:
    """`function(settings, tensors)`, which multiplies in `dtype` on the current `device`.

    The function may decide from nothing but `settings`, the tensors' layouts, the GPU and torch's
    use of TF32. It must start every kernel through `launching.launch`. It may empty `tensors`, to
    free them early.
    """
    if not launching.may_bypass():
        return function(settings, tensors)
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    layouts = [
        None if each is None else (each.shape, each.stride(), each.dtype) for each in tensors
    ]
    misalignments = [address % ALIGNMENT for address in addresses]
    aliases = map(addresses.index, addresses)
    machine = device, hardware.gpu_of(device), allows_tf32(dtype)
    kind = function, settings, machine, *layouts, *misalignments, *aliases
    if (recording := _recordings.get(kind)) is not None:
        return recording.replay(tensors, addresses, device)

    if len(_runs) >= _MOST_KINDS:
        _runs.clear()
        _recordings.clear()
    _runs[kind] += 1
    if _runs[kind] <= PLAIN_RUNS or kind in _recordings:
        return function(settings, tensors)
    with _Recorder(addresses, layouts, device) as recorder, launching.reported_to(recorder.note):
        results = function(settings, tensors)
    _recordings[kind] = recorder.finish(results)
    return results


class _Step(NamedTuple):
    """One launch. Tensors go by number: first the pass's inputs, then its allocations."""

    allocations: range
    shortcut: Shortcut
    grid: tuple[int, ...]
    values: list[Any]
    """The kernel's arguments, with None for each tensor."""
    pointers: list[tuple[int, int]]
    """Each is a place among those, and a tensor's number."""
    descriptors: list[tuple[int, int, View]]
    last_uses: list[int]


class _Recording(NamedTuple):
    layouts: list[Any]
    steps: list[_Step]
    results: list[int | None]

    def replay(self, tensors: Tensors, addresses: list[int], device: torch.device) -> Tensors:
        layouts, steps, results = self
        for allocations, shortcut, grid, values, pointers, descriptors, last_uses in steps:
            for number in allocations:
                shape, strides, dtype = layouts[number]
                tensors.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))
                addresses.append(tensors[number].data_ptr())
            arguments = values.copy()
            for place, number in pointers:
                arguments[place] = addresses[number]
            for place, number, view in descriptors:
                arguments[place] = bind(view, tensors[number])
            shortcut.launch(grid, device.index, arguments)
            for number in last_uses:
                tensors[number] = None
        return [None if number is None else tensors[number] for number in results]


class _Recorder(TorchDispatchMode):
    """It knows a tensor by its address, and keeps none alive."""

    def __init__(
        self, addresses: list[int], layouts: Sequence[_Layout | None], device: torch.device
    ) -> None:
        super().__init__()
        self.device, self.inputs = device, len(layouts)
        self.layouts: list[Any] = list(layouts)
        self.numbers = {address: addresses.index(address) for address in addresses if address}
        self.steps: list[_Step] = []
        self.is_complete = True

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operator(*args, **kwargs or {})
        if operator.overloadpacket in _ALLOCATIONS:
            if result.device == self.device and result.numel() > 0:
                self.numbers[result.data_ptr()] = len(self.layouts)
                self.layouts.append(_layout_of(result))
        elif not (operator.is_view and _start_alike(result, args[0])):
            self.is_complete = False
        return result

    def note(
        self, shortcut: Shortcut | None, grid: tuple[int, ...], arguments: tuple[Any, ...]
    ) -> None:
        if shortcut is None:
            self.is_complete = False
            return
        values, pointers, descriptors = list(arguments), [], []
        for place, argument in enumerate(arguments):
            if isinstance(argument, Tensor):
                pointers.append((place, self._number_of(argument)))
                values[place] = None
            elif isinstance(argument, Bound):
                descriptors.append((place, self._number_of(argument.tensor), argument.view))
                values[place] = None
        allocations = range(self._allocated_for_steps(), len(self.layouts))
        self.steps.append(_Step(allocations, shortcut, grid, values, pointers, descriptors, []))

    def finish(self, results: Tensors) -> _Recording | None:
        """None, unless the steps are all that the pass did."""
        numbers = [None if result is None else self._number_of(result) for result in results]
        if not self.is_complete or self._allocated_for_steps() < len(self.layouts):
            return None
        pairs = zip(numbers, results, strict=True)
        returned = [(number, result) for number, result in pairs if number is not None]
        for number, result in returned:
            # A view of a whole allocation is allocated with its own layout in the first place.
            layout = _layout_of(result)
            if number >= self.inputs and _extent(layout) == _extent(self.layouts[number]):
                self.layouts[number] = layout
        if any(_layout_of(result) != self.layouts[number] for number, result in returned):
            return None
        still_needed = set(numbers)
        for step in reversed(self.steps):
            used = {use[1] for use in (*step.pointers, *step.descriptors)}
            step.last_uses.extend(used - still_needed)
            still_needed |= used
        return _Recording(self.layouts, self.steps, numbers)

    def _number_of(self, tensor: Tensor) -> int:
        if tensor.data_ptr() not in self.numbers:
            self.is_complete = False
        return self.numbers.get(tensor.data_ptr(), 0)

    def _allocated_for_steps(self) -> int:
        return self.steps[-1].allocations.stop if self.steps else self.inputs


def _layout_of(tensor: Tensor) -> _Layout:
    return tensor.shape, tensor.stride(), tensor.dtype


def _extent(layout: _Layout) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    shape, strides, dtype = layout
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return (last + 1) * dtype.itemsize


def _start_alike(view: object, base: Tensor) -> bool:
    return isinstance(view, Tensor) and view.data_ptr() == base.data_ptr()
