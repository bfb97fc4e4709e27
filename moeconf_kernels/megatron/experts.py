"""`FusedExperts`, the module that stands where Megatron's experts do."""

import re
from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe.experts import TEGroupedMLP
from torch import Tensor

from moeconf.model import fp8
from moeconf.model.backend import OLDEST_CAPABILITY
from moeconf.model.megatron_experts import why_not_our_experts
from moeconf_kernels.activation import Activation
from moeconf_kernels.fused.experts import DTYPES, why_not_fused
from moeconf_kernels.fused.fp8.operands import QuantizedExperts
from moeconf_kernels.megatron import installed_release
from moeconf_kernels.megatron.activation import activation_of
from moeconf_kernels.megatron.linear import GroupedLinear, Parameters
from moeconf_kernels.megatron.optimizer_state import guard_optimizers

_SEQUENTIAL_KEY = re.compile(r"local_experts\.(\d+)\.(linear_fc[12]\.(?:weight|bias|_extra_state))")

guard_optimizers()  # also for a spec that names `FusedExperts`, with no registration


def obstacle_to(config: Any) -> str | None:
    """What keeps the fused experts from computing Megatron's `config` on this machine."""
    if reason := why_not_our_experts(config, installed_release()):
        return reason
    if config.params_dtype not in DTYPES:
        return f"params_dtype is {config.params_dtype}, which the kernels lack"
    if isinstance(config.activation_func, torch.nn.Module) and config.activation_func.state_dict():
        return "activation_func has parameters or buffers of its own"
    if config.fp8 and not isinstance(activation_of(config), Activation):
        return "fp8 is set, and the FP8 kernels cannot fuse this activation_func"
    if not torch.cuda.is_available():
        return why_not_fused(torch.device("cpu"))
    if (capability := torch.cuda.get_device_capability()) < OLDEST_CAPABILITY:
        return "the GPU is older than Ampere"
    return fp8.why_not_on(config, capability) or why_not_fused(torch.device("cuda"))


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
        self.register_load_state_dict_pre_hook(_drop_quantized)
        self.layer_number: int | None = None
        self.is_mtp_layer = False
        self.is_first_microbatch = False
        """Megatron's schedules set it in each step. Until one has, no weights are cached."""
        self._quantized: QuantizedExperts | None = None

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
        in_fp8 = self._is_in_fp8()
        quantized = self._quantized_for_this_step(layers) if in_fp8 else None
        return run_experts(x, counts, probs, layers, self.activation, in_fp8, quantized), None

    def _is_in_fp8(self) -> bool:
        config = self.config
        if not (config.fp8 and config.first_last_layers_bf16) or self.is_mtp_layer:
            return bool(config.fp8)
        if self.layer_number is None:
            raise ValueError(
                "first_last_layers_bf16 is set, but FusedExperts does not know its layer. Call "
                "register_megatron() before building the model, or set its layer_number."
            )
        return fp8.recipe_of(config, self.layer_number) is not None

    @torch.compiler.disable
    def _quantized_for_this_step(
        self, layers: tuple[Parameters, Parameters]
    ) -> QuantizedExperts | None:
        """None has them quantized in each pass, which can never be stale."""
        from moeconf_kernels.megatron.fp8 import quantize  # it needs Triton

        config = self.config
        # Generation may follow an optimizer step without a schedule, and a graph replays no Python.
        may_cache = self.training and config.cuda_graph_impl == "none"
        if self.is_first_microbatch or not may_cache:
            self._quantized = None
        if self.is_first_microbatch and may_cache and not config.disable_parameter_transpose_cache:
            with torch.cuda.device_of(layers[0].weights[0]):
                self._quantized = quantize(*layers)
        self.is_first_microbatch = False
        return self._quantized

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


def _drop_quantized(experts: FusedExperts, *_: Any) -> None:
    experts._quantized = None


def _rename_sequential_keys(
    _: FusedExperts, state: dict[str, Any], prefix: str, *rest: Any
) -> None:
    """Let a plain state dict of the sequential experts load."""
    for key in [key for key in state if key.startswith(prefix)]:
        if match := _SEQUENTIAL_KEY.fullmatch(key, len(prefix)):
            state[f"{prefix}{match[2]}{match[1]}"] = state.pop(key)
