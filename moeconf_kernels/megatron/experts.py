"""`FusedExperts`, a module of our own for a spec that names it."""

from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe.experts import TEGroupedMLP
from torch import Tensor

from moeconf_kernels.fused.experts import why_not_fused
from moeconf_kernels.megatron import names, settings
from moeconf_kernels.megatron.activation import activation_of
from moeconf_kernels.megatron.ddp import watch_ddp
from moeconf_kernels.megatron.linear import GroupedLinear
from moeconf_kernels.megatron.notices import log_first_fused_layer
from moeconf_kernels.megatron.optimizer_state import guard_optimizers
from moeconf_kernels.megatron.projection import Projection
from moeconf_kernels.megatron.weight_cache import cache_within_schedules

# Here and not in `registration`, since a spec may name the class without that.
guard_optimizers()
cache_within_schedules()
watch_ddp()


def why_not_built(config: Any) -> str | None:
    if config.init_model_with_meta_device:
        return "init_model_with_meta_device is set, and it lacks initialization on the meta device"
    return settings.obstacle_to(config)


class FusedExperts(TEGroupedMLP):  # type: ignore[misc]
    """Megatron's grouped experts on moeconf's kernels, for `MoESubmodules.experts`.

    It needs no Transformer Engine. From its base class it takes only `sharded_state_dict`, and
    the type by which other code tells how the parameters are named.
    """

    def __init__(
        self,
        num_local_experts: int,
        config: Any,
        submodules: Any = None,
        pg_collection: Any = None,
        name: str | None = None,
    ) -> None:
        if reason := why_not_built(config):
            raise ValueError(f"FusedExperts cannot be built: {reason}")
        MegatronModule.__init__(self, config)
        groups = pg_collection or ProcessGroupCollection.use_mpu_process_groups()
        self.num_local_experts = num_local_experts
        self.ep_group, self.tp_group = groups.ep, groups.expt_tp
        self.activation_func, self.activation = config.activation_func, activation_of(config)
        self.input_size = getattr(config, "moe_latent_size", None) or config.hidden_size
        width = config.moe_ffn_hidden_size
        fc1_width = 2 * width if config.gated_linear_unit else width
        self.linear_fc1 = GroupedLinear(config, groups, (fc1_width, self.input_size), split=0)
        self.linear_fc2 = GroupedLinear(config, groups, (self.input_size, width), split=1)
        for _ in range(num_local_experts):  # in the sequential experts' order, for their values
            self.linear_fc1.add_expert(config.init_method)
            self.linear_fc2.add_expert(config.output_layer_init_method)
        self.register_load_state_dict_pre_hook(names.rename_to_grouped)
        self.layer_number: int | None = None
        self.is_mtp_layer = False
        self.ran_fused = False

    @torch.compiler.disable
    def forward(
        self,
        permuted_local_hidden_states: Tensor,
        tokens_per_expert: Tensor,
        permuted_probs: Tensor,
    ) -> tuple[Tensor, None]:
        """Each row through its expert, times its probability. The bias is added already."""
        from moeconf_kernels.megatron.autograd import run_experts  # it needs Triton

        x, counts = permuted_local_hidden_states, torch.as_tensor(tokens_per_expert)
        probs = permuted_probs.reshape(-1)
        self._check(x, counts, probs)
        # Called, because DDP's hooks on them wait until their parameters have been gathered.
        fc1, fc2 = self.linear_fc1(), self.linear_fc2()
        if torch.is_autocast_enabled(x.device.type):  # a cast of the weights would be a copy
            x = x.to(fc1.weights[0].dtype)
        _check_types(x, fc1, fc2)
        in_fp8 = settings.is_in_fp8(self.config, self.layer_number, self.is_mtp_layer)
        y = run_experts(self, x, counts, probs, fc1, fc2, self.activation, in_fp8)
        self.ran_fused = True
        log_first_fused_layer()
        return y, None

    def backward_dw(self) -> None:
        """Compute the weight gradients that the oldest backward pass has left."""
        self.linear_fc2.backward_dw()
        self.linear_fc1.backward_dw()

    def _check(self, x: Tensor, counts: Tensor, probs: Tensor) -> None:
        if obstacle := why_not_fused(x.device):
            raise RuntimeError(f"FusedExperts cannot run on {x.device}: {obstacle}")
        for linear in self.linear_fc1, self.linear_fc2:
            if not isinstance(linear, GroupedLinear):
                raise TypeError(
                    f"a linear layer of FusedExperts was replaced by {type(linear).__name__}, "
                    "which the kernels would bypass. Use Megatron's own experts with "
                    "register_megatron(), or keep adapters off the routed experts."
                )
        expected = (probs.numel(), self.input_size), (self.num_local_experts,)
        if (x.shape, counts.shape) != expected or probs.device != x.device:
            raise ValueError(
                f"expected rows of {self.input_size} values, a probability for each on the same "
                f"device, and {self.num_local_experts} counts; got the shapes {tuple(x.shape)}, "
                f"{tuple(probs.shape)} and {tuple(counts.shape)}"
            )


def _check_types(x: Tensor, fc1: Projection, fc2: Projection) -> None:
    for each in *fc1.weights[:1], *fc1.biases[:1], *fc2.weights[:1], *fc2.biases[:1]:
        if (each.dtype, each.device) != (x.dtype, x.device):
            raise TypeError(
                f"the rows are {x.dtype} on {x.device}, but the experts are {each.dtype} on "
                f"{each.device}"
            )
