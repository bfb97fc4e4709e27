"""The weights in FP8, kept for as long as they cannot change.

Optimizers and trainers write weights through `.data`, which nothing can detect. They do so between
the calls of Megatron's schedule, each of which runs all micro-batches of a step. So the copies last
for one such call, and take no memory while the optimizer steps or a trainer offloads the model.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from moeconf_kernels.fused.fp8.operands import Weight
from moeconf_kernels.fused.scattered import Scattered, is_capturing
from moeconf_kernels.megatron.patching import wrap
from moeconf_kernels.megatron.projection import Projection

_SCHEDULES = (
    "forward_backward_no_pipelining",
    "forward_backward_pipelining_with_interleaving",
    "forward_backward_pipelining_without_interleaving",
)


class _Copy(NamedTuple):
    weight: Weight
    places: Tensor
    """The table of the weights' addresses. Weights that move get another."""
    versions: list[int]


_copies: dict[tuple[Tensor, bool], _Copy] | None = None
"""By the first expert's weight, and whether the copy is transposed. None while nothing is kept."""


@contextlib.contextmanager
def cache_quantized_weights() -> Iterator[None]:
    """Quantize each weight only once within this block, in which no weight may change.

    Megatron's schedules are such a block already. This is for a training loop of your own.
    """
    global _copies
    outer, _copies = _copies, {}
    try:
        yield
    finally:
        _copies = outer


def cache_within_schedules() -> None:
    from megatron.core.pipeline_parallel import schedules

    for name in _SCHEDULES:
        wrap(schedules, name, _run_schedule)


def _run_schedule(schedule: Callable[..., Any], *args: Any, **named: Any) -> Any:
    with cache_quantized_weights():
        return schedule(*args, **named)


def cached(
    projection: Projection,
    weight: Scattered,
    transposed: bool,
    quantize: Callable[[Scattered], Weight],
) -> Weight | None:
    """None if no copy may be kept: a CUDA graph would outlive it, and it would defeat FSDP."""
    first = projection.weights[0]
    if _copies is None or is_capturing(weight.device) or hasattr(first, "__fsdp_param__"):
        return None
    key, versions = (first, transposed), projection.versions()
    copy = _copies.get(key)
    if copy is None or copy.places is not weight.places or copy.versions != versions:
        quantized = quantize(weight.mT if transposed else weight)
        copy = _copies[key] = _Copy(quantized, weight.places, versions)
    return copy.weight
