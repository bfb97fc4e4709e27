"""Optimizer state that the other kind of experts saved.

Megatron's default format stores flat buckets in the order of the parameters, and a plain state
dict stores lists. Neither has names, and the grouped and the sequential experts differ in order.
Megatron would load such state, and its first step would scramble the weights.

Nothing records the order, but the state's master weights are the model's weights, which are loaded
by name. So the two are compared as the state loads.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.optimizer.optimizer import Float16OptimizerWithFloat16Params, FP32Optimizer
from megatron.core.transformer.moe.experts import SequentialMLP, TEGroupedMLP
from torch import Tensor

from moeconf_kernels.megatron import names
from moeconf_kernels.megatron.patching import wrap

_ALIGNMENT = 64
"""In a bucket, each parameter starts at a multiple of so many elements."""
_SAMPLES = 4096
_TOLERANCE = 0.25
"""Of the relative distance. FP8's rounding gives 0.04, and unrelated weights 1.4."""
_REMEDY = (
    "If moeconf 0.2.0 saved it, resume with `python -m moeconf_kernels.megatron --grouped-order` "
    "or `register_megatron(grouped_order=True)`, and otherwise with the experts that saved it. "
    "Then save with --dist-ckpt-optim-fully-reshardable, which opens with either kind."
)

Starts = dict[Tensor, int]
"""Where each parameter begins within a `_Stretch`."""


class WrongOrderError(ValueError):
    def __init__(self, why_not_reordered: str) -> None:
        super().__init__(
            "the optimizer's state lists the parameters in another order than this model does, as "
            "happens between Megatron's grouped and sequential experts. Training on would scramble "
            f"the weights, and the state cannot be reordered: {why_not_reordered}. {_REMEDY}"
        )


def guard_optimizers() -> None:
    for name in "load_parameter_state_from_dp_reshardable", "load_parameter_state_from_dp_zero":
        wrap(DistributedOptimizer, name, _load_buckets)
    wrap(DistributedOptimizer, "sharded_param_state_dp_reshardable", _describe_buckets)
    wrap(DistributedOptimizer, "step_with_ready_grads", _step)
    wrap(Float16OptimizerWithFloat16Params, "load_state_dict", _load_master_lists)
    wrap(FP32Optimizer, "load_state_dict", _load_moment_lists)


class _Stretch(NamedTuple):
    """The part of the optimizer's buckets that holds one layer's experts."""

    experts: torch.nn.Module
    own: Starts
    other: Starts
    size: int

    @property
    def sample_step(self) -> int:
        return self.size // _SAMPLES | 1  # odd, so that it does not follow one column

    def sample_weights(self) -> Tensor:
        """A sample of the model's weights in this order, and one in the other order."""
        samples = []
        for starts in self.own, self.other:
            present = (weight for weight in starts if not _is_offloaded(weight))
            pieces = ((starts[weight], weight.detach().float()) for weight in present)
            samples.append(_assemble(pieces, self.size, self.sample_step))
        return torch.stack(samples)


def _stretches(optimizer: Any) -> Iterator[_Stretch]:
    modules = [module for chunk in optimizer.model_chunks for module in chunk.modules()]
    for experts in modules:
        if not isinstance(experts, SequentialMLP | TEGroupedMLP):
            continue
        for buffer in optimizer.buffers:
            places = {
                parameter: name.place_in_other_order()
                for text, parameter in experts.named_parameters()
                if parameter in buffer.param_index_map and (name := names.parse(text))
            }
            own, size = _lay_out(list(places))
            other, _ = _lay_out(sorted(places, key=places.__getitem__))
            if own != other:
                yield _Stretch(experts, own, other, size)


def _lay_out(parameters: list[Any]) -> tuple[Starts, int]:
    starts, size = {}, 0
    for parameter in reversed(parameters):  # the order of the backward pass
        starts[parameter] = size
        size += parameter.numel() + -parameter.numel() % _ALIGNMENT
    return starts, size


def _is_offloaded(weight: Tensor) -> bool:
    """Trainers free the storage under a weight, and keep its shape."""
    return type(weight.data) is Tensor and weight.untyped_storage().nbytes() == 0


def _assemble(pieces: Iterable[tuple[int, Tensor]], size: int, step: int) -> Tensor:
    """Every `step`th of `size` values, from pieces and their starts. The rest are zeros."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    whole = torch.zeros(len(range(0, size, step)), dtype=torch.float32, device=torch.device(device))
    for start, piece in pieces:
        values = piece.detach().flatten()[-start % step :: step]
        first = len(range(0, start, step))
        whole[first : first + len(values)] = values
    return whole


def _local_states(optimizer: Any, stretch: _Stretch) -> dict[Tensor, dict[str, Tensor]]:
    """The master weight ("param") and the moments of this rank's share of each parameter."""
    mine = [each for each in stretch.own if each in optimizer.model_param_gbuf_map]
    return {each: optimizer._get_main_param_and_optimizer_states(each) for each in mine}


def _share_start(optimizer: Any, parameter: Tensor) -> int:
    start: int = optimizer._get_model_param_range_map(parameter)["param"].start
    return start


def _gather(optimizer: Any, stretch: _Stretch, shares: dict[Tensor, Tensor], step: int) -> Tensor:
    """Join the shares of all data-parallel ranks."""
    pieces = [(stretch.own[p] + _share_start(optimizer, p), share) for p, share in shares.items()]
    whole = _assemble(pieces, stretch.size, step)
    torch.distributed.all_reduce(whole, group=optimizer.data_parallel_group)
    return whole


def _order_of(masters: Tensor, weights: Tensor) -> Literal["own", "other"] | None:
    """None if the master weights are not the model's in either order."""
    is_value = (weights != 0).all(dim=0)  # either order's padding is not, and is saved as garbage
    masters, weights = masters[is_value], weights[:, is_value]
    own, other = (weights - masters).norm(dim=1).tolist()
    if not min(own, other) < _TOLERANCE * weights[0].norm().item():
        return None
    return "own" if own <= other else "other"


def _describe_buckets(
    describe: Callable[..., Any], optimizer: Any, *args: Any, **named: Any
) -> Any:
    """A float32 weight is its own master, and must not be overwritten before the comparison."""
    state = describe(optimizer, *args, **named)
    is_loading = args[1] if len(args) > 1 else named.get("is_loading")
    if is_loading and any(buffer.param_dtype == torch.float32 for buffer in optimizer.buffers):
        for shard in nested_values(state):
            if getattr(shard, "key", "").endswith(".param"):
                shard.data = shard.data.detach().clone()
    return state


def _load_buckets(load: Callable[..., None], optimizer: Any, *args: Any, **named: Any) -> None:
    samples = [(stretch, stretch.sample_weights()) for stretch in _stretches(optimizer)]
    load(optimizer, *args, **named)
    optimizer.moeconf_unchecked = []
    for stretch, weights in samples:
        states = _local_states(optimizer, stretch)
        shares = {parameter: state["param"] for parameter, state in states.items()}
        masters = _gather(optimizer, stretch, shares, stretch.sample_step)
        # Averaged, so that all ranks come to the same verdict.
        torch.distributed.all_reduce(weights, group=optimizer.data_parallel_group)
        order = _order_of(masters, weights / optimizer.data_parallel_group.size())
        if order == "other":
            _reorder(optimizer, stretch, states)
        elif order is None:  # the model's weights may still be to come
            optimizer.moeconf_unchecked.append((stretch, masters))


@torch.no_grad()
def _reorder(optimizer: Any, stretch: _Stretch, states: dict[Tensor, dict[str, Tensor]]) -> None:
    if any(parameter.numel() % _ALIGNMENT for parameter in stretch.own):
        raise WrongOrderError(f"a parameter's size is no multiple of {_ALIGNMENT}")
    for key in "param", *getattr(optimizer, "optimizer_state_keys", ("exp_avg", "exp_avg_sq")):
        shares = {parameter: state[key] for parameter, state in states.items()}
        saved = _gather(optimizer, stretch, shares, step=1)
        for parameter, share in shares.items():
            start = stretch.other[parameter] + _share_start(optimizer, parameter)
            share.copy_(saved[start : start + share.numel()])
    for parameter, state in states.items():  # the precision-aware optimizer has handed out copies
        optimizer._set_main_param_and_optimizer_states(parameter, state)


def _step(step: Callable[..., Any], optimizer: Any, *args: Any, **named: Any) -> Any:
    for stretch, masters in getattr(optimizer, "moeconf_unchecked", ()):
        order = _order_of(masters, stretch.sample_weights())
        if order == "other":
            raise WrongOrderError("it was loaded before the model's weights")
        if order is None and type(stretch.experts) is not TEGroupedMLP:
            warnings.warn(
                "moeconf cannot tell in which order the optimizer's state lists the experts' "
                "parameters, because it holds no copy of the model's weights. If the grouped "
                f"experts saved it and the sequential ones run, or the reverse, stop. {_REMEDY}",
                stacklevel=1,
            )
    optimizer.moeconf_unchecked = []
    return step(optimizer, *args, **named)


def _load_master_lists(load: Callable[..., Any], optimizer: Any, state: dict[str, Any]) -> Any:
    saved_groups = state.get("fp32_from_fp16_params", ())
    for weights, masters in zip(optimizer.float16_groups, saved_groups, strict=False):
        _refuse_permutation([each.shape for each in weights], [each.shape for each in masters])
        if weights and not any(map(_is_offloaded, weights)):
            dtype = weights[0].dtype
            _refuse_permutation(_first_values(weights, dtype), _first_values(masters, dtype))
    return load(optimizer, state)


def _load_moment_lists(load: Callable[..., Any], optimizer: Any, state: dict[str, Any]) -> Any:
    """This optimizer has no master weights, so only the shapes can tell."""
    weights = [each for group in optimizer.optimizer.param_groups for each in group["params"]]
    own, saved = [], []
    for index, weight in enumerate(weights):
        if "exp_avg" in (moments := state["state"].get(index, {})):
            own.append(weight.shape)
            saved.append(moments["exp_avg"].shape)
    _refuse_permutation(own, saved)
    return load(optimizer, state)


def _first_values(tensors: list[Tensor], dtype: torch.dtype) -> list[list[float]]:
    return [each.detach().flatten()[:8].to(dtype).tolist() for each in tensors]


def _refuse_permutation(own: list[Any], saved: list[Any]) -> None:
    if own != saved and sorted(own) == sorted(saved):
        raise WrongOrderError("it is a plain state dict")
