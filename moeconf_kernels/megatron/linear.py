"""One linear layer of `FusedExperts`: its parameters, delayed gradients and checkpoint."""

import collections
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.dist_checkpointing.utils import replace_prefix_for_sharding
from megatron.core.tensor_parallel import layers
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from megatron.core.utils import divide
from torch import Tensor, nn

from moeconf_kernels.fused.passes import Wgrad
from moeconf_kernels.fused.scattered import scattered
from moeconf_kernels.megatron.names import numbered
from moeconf_kernels.megatron.projection import Gradients, Projection, at_once


class GroupedLinear(nn.Module):
    """`weight0`, `bias0`, `weight1` and so on, as in Transformer Engine's layer of this name.

    `shape` is that of a whole weight, and ETP splits its dimension `split`.
    """

    def __init__(self, config: Any, groups: Any, shape: tuple[int, int], split: int) -> None:
        super().__init__()
        self.config, self.groups, self.whole_shape, self.split = config, groups, shape, split
        self.num_gemms, self.use_bias = 0, config.add_bias_linear
        self.delay_wgrad_compute = config.delay_wgrad_compute or getattr(
            config, "overlap_dispatch_backward_with_experts_wgrad", False
        )
        self._delayed: collections.deque[tuple[Projection, Wgrad]] = collections.deque()
        self._wgrad_hooks: list[Callable[[], None]] = []
        self.register_load_state_dict_pre_hook(_drop_extra_states)

    def add_expert(self, init_method: Callable[[Tensor], object]) -> None:
        config, split, etp = self.config, self.split, self.groups.expt_tp
        shape = list(self.whole_shape)
        shape[split] = divide(shape[split], etp.size())
        device = "cpu" if config.use_cpu_initialization else torch.cuda.current_device()
        weight = nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=device))
        if not config.perform_initialization:
            layers.set_tensor_model_parallel_attributes(weight, True, split, 1)
        elif config.use_cpu_initialization:
            layers._initialize_affine_weight_cpu(
                *(weight, *self.whole_shape, shape[split], split, init_method),
                params_dtype=config.params_dtype,
                rank=etp.rank(),
                world_size=etp.size(),
            )
        else:
            layers._initialize_affine_weight_gpu(weight, init_method, split, is_expert=True)
        self._adopt("weight", weight)
        if self.use_bias:
            bias = nn.Parameter(weight.new_zeros(shape[0]))
            if split == 0:
                layers.set_tensor_model_parallel_attributes(bias, True, 0, 1)
            self._adopt("bias", bias)
        self.num_gemms += 1

    def _adopt(self, kind: str, parameter: Any) -> None:
        config = self.config
        # False makes DDP reduce it over the experts' data-parallel group, where that differs.
        parameter.allreduce = (
            config.expert_model_parallel_size == 1
            and config.expert_tensor_parallel_size == config.tensor_model_parallel_size
            and getattr(config, "gtp_weight_remat_size", 1) == 1
        )
        if self.delay_wgrad_compute:
            parameter.skip_backward_post_hook = True
        self.register_parameter(f"{kind}{self.num_gemms}", parameter)

    def forward(self) -> Projection:
        """It computes nothing: the kernels take both layers at once."""
        weights, biases = self._all("weight"), self._all("bias") if self.use_bias else []
        into_main_grad = self.config.gradient_accumulation_fusion
        deliver = self._delay if self.delay_wgrad_compute else at_once
        return Projection(weights, biases, scattered(weights), into_main_grad, deliver)

    def _all(self, kind: str) -> list[Any]:
        return [self._parameters[name] for name in numbered(kind, self.num_gemms)]

    def _delay(self, projection: Projection, wgrad: Wgrad) -> Gradients:
        # Unless DDP has handed over its hooks, it reduces the gradients straight after backward.
        in_ddp = hasattr(projection.weights[0], "grad_added_to_main_grad")
        if self._wgrad_hooks or not in_ddp:
            self._delayed.append((projection, wgrad))
            return [None] * (len(projection.weights) + len(projection.biases))
        return at_once(projection, wgrad)

    def need_backward_dw(self) -> bool:
        return bool(self.delay_wgrad_compute)

    def register_wgrad_accumulation_and_reduce_hooks(self, hook: Callable[[], None]) -> None:
        """DDP calls this for each parameter whose gradient comes in `backward_dw`."""
        self._wgrad_hooks.append(hook)

    @torch.no_grad()
    def backward_dw(self) -> None:
        if not self._delayed:
            return
        projection, wgrad = self._delayed.popleft()
        with torch.cuda.device_of(projection.weights[0]):
            gradients = at_once(projection, wgrad)
        parameters = projection.weights + projection.biases
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if gradient is not None:
                parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient
        for hook in self._wgrad_hooks:
            hook()

    def get_extra_state(self) -> None:
        """Megatron's layers have this key for the state of FP8."""

    def set_extra_state(self, state: object) -> None:
        """There is none to restore."""

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[Any, ...] = (), metadata: Any = None
    ) -> dict[str, Any]:
        groups, state = self.groups, self.state_dict(keep_vars=True)
        split = {"weight": self.split} | ({"bias": 0} if self.split == 0 else {})
        sharded = {}
        for local in range(self.num_gemms):
            expert = groups.ep.rank() * self.num_gemms + local
            if metadata.get("singleton_local_shards"):
                stored_as, offsets = f"{expert}.{prefix}", sharded_offsets
            else:
                among = len(sharded_offsets), expert, groups.ep.size() * self.num_gemms
                stored_as, offsets = prefix, (*sharded_offsets, among)
            names = {kind: f"{kind}{local}" for kind in ("weight", "bias")[: 1 + self.use_bias]}
            names["_extra_state"] = f"_extra_state{local or ''}"
            shards = make_sharded_tensors_for_checkpoint(
                *({kind: state.get(name) for kind, name in names.items()}, "", split, offsets),
                tp_group=groups.expt_tp,
                dp_cp_group=metadata["dp_cp_group"],
            )
            replace_prefix_for_sharding(shards, "", stored_as)
            for kind, shard in shards.items():
                whole = getattr(shard, "is_data_parallel_fully_shard", False)
                shard.replica_id = (*shard.replica_id[:2], 0 if whole else groups.expt_dp.rank())
                sharded[prefix + names[kind]] = shard
        return sharded

    def extra_repr(self) -> str:
        return f"{self.num_gemms} x {tuple(self._all('weight')[0].shape)}, bias={self.use_bias}"


def _drop_extra_states(_: GroupedLinear, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """A checkpoint has one for each expert, or none at all."""
    for key in [key for key in state if key.startswith(f"{prefix}_extra_state")]:
        del state[key]
    state[f"{prefix}_extra_state"] = None
