"""`FusedExperts`, the module that stands where Megatron's experts do."""

import re
from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe.experts import TEGroupedMLP
from torch import Tensor

from moeconf.model.backend import OLDEST_CAPABILITY
from moeconf.model.megatron_experts import why_not_our_experts
from moeconf_kernels.fused.experts import DTYPES, why_not_fused
from moeconf_kernels.megatron import installed_release
from moeconf_kernels.megatron.activation import activation_of
from moeconf_kernels.megatron.linear import GroupedLinear

_SEQUENTIAL_KEY = re.compile(r"local_experts\.(\d+)\.(linear_fc[12]\.(?:weight|bias|_extra_state))")


def obstacle_to(config: Any) -> str | None:
    """What keeps the fused experts from computing Megatron's `config` on this machine."""
    if reason := why_not_our_experts(config, installed_release()):
        return reason
    if config.params_dtype not in DTYPES:
        return f"params_dtype is {config.params_dtype}, which the kernels lack"
    if isinstance(config.activation_func, torch.nn.Module) and config.activation_func.state_dict():
        return "activation_func has parameters or buffers of its own"
    if not torch.cuda.is_available():
        return why_not_fused(torch.device("cpu"))
    if torch.cuda.get_device_capability() < OLDEST_CAPABILITY:
        return "the GPU is older than Ampere"
    return why_not_fused(torch.device("cuda"))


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
        if reason := obstacle_to(config):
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
        self.register_load_state_dict_pre_hook(_rename_sequential_keys)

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
        if self.config.moe_apply_probs_on_input:
            x, probs = (probs[:, None] * x).to(x.dtype), torch.ones_like(probs)
        # Called, because DDP's hooks on them wait until their parameters have been gathered.
        layers = self.linear_fc1(), self.linear_fc2()
        return run_experts(x, counts, probs, layers, self.activation), None

    def backward_dw(self) -> None:
        """Compute the weight gradients that the oldest backward pass has left."""
        self.linear_fc2.backward_dw()
        self.linear_fc1.backward_dw()

    def _check(self, x: Tensor, counts: Tensor, probs: Tensor) -> None:
        for linear in self.linear_fc1, self.linear_fc2:
            if not isinstance(linear, GroupedLinear):
                raise TypeError(
                    f"a linear layer of FusedExperts was replaced by {type(linear).__name__}, "
                    "which the kernels would bypass. Keep adapters off the routed experts, or use "
                    "Megatron's own experts."
                )
        expected = (probs.numel(), self.input_size), (self.num_local_experts,)
        if (x.shape, counts.shape) != expected or probs.device != x.device:
            raise ValueError(
                f"expected rows of {self.input_size} values, a probability for each on the same "
                f"device, and {self.num_local_experts} counts; got the shapes {tuple(x.shape)}, "
                f"{tuple(probs.shape)} and {tuple(counts.shape)}"
            )


def _rename_sequential_keys(
    _: FusedExperts, state: dict[str, Any], prefix: str, *rest: Any
) -> None:
    """Let a plain state dict of the sequential experts load."""
    for key in [key for key in state if key.startswith(prefix)]:
        if match := _SEQUENTIAL_KEY.fullmatch(key, len(prefix)):
            state[f"{prefix}{match[2]}{match[1]}"] = state.pop(key)
