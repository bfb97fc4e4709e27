"""The layer itself."""

from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from moeconf import TransformerConfig
from moeconf_kernels.layer.experts import Experts, expert_op
from moeconf_kernels.layer.inputs import autocast, require_tokens
from moeconf_kernels.layer.latent import LatentProjections
from moeconf_kernels.layer.memory.offload import Offloader
from moeconf_kernels.layer.memory.recompute import recomputed
from moeconf_kernels.layer.parallel.dispatch import Compute, dispatcher
from moeconf_kernels.layer.parallel.groups import Groups
from moeconf_kernels.layer.parallel.share import Share
from moeconf_kernels.layer.plan import make_plan
from moeconf_kernels.layer.routing.router import Router, Statistics, is_random
from moeconf_kernels.layer.shared_experts import SharedExperts
from moeconf_kernels.layer.state import adapters, megatron, optimizer
from moeconf_kernels.layer.state.initialization import Initializer

_Part = TypeVar("_Part", bound=nn.Module)


class MoELayer(nn.Module):
    """Router, routed experts and shared experts, as in Megatron. `build_moe_layer` makes one."""

    def __init__(
        self,
        config: TransformerConfig,
        groups: Groups,
        layer_number: int,
        batch_first: bool,
        device: torch.device,
    ) -> None:
        """Lay the parameters out on the meta device, for a layer that will run on `device`."""
        super().__init__()
        self.config, self.groups = config, groups
        self.layer_number, self.batch_first = layer_number, batch_first
        self.share = Share.of(config, groups)
        shared, latent = config.moe_shared_expert_intermediate_size, config.moe_latent_size
        with torch.device("meta"):
            self.router = Router(config, groups, layer_number, batch_first, device)
            self.experts = Experts(config, self.share)
            self.shared_experts = SharedExperts(config, shared) if shared else None
            self.latent = LatentProjections(config, latent) if latent else None
        self._plan_for(device)
        if groups.shards > 1:
            self.register_state_dict_post_hook(adapters.present_whole)
            self.register_load_state_dict_pre_hook(adapters.take_share)
            optimizer.watch(self)

    def _plan_for(self, device: torch.device) -> None:
        experts = self._part(Experts)
        self.plan = make_plan(self.config, self.groups, self.layer_number, device, experts.w1.dtype)
        op = experts.op = expert_op(self.plan)
        experts.fp8 = self.plan.fp8
        if self.shared_experts is not None:
            self._part(SharedExperts).fused_op = op if self.plan.backend == "triton" else None

    def _part(self, kind: type[_Part]) -> _Part:
        """Look through the wrappers that PEFT, for one, puts in a submodule's place."""
        return next(module for module in self.modules() if isinstance(module, kind))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        dtype = self._part(Experts).w1.dtype
        self._part(Experts).drop_quantized()
        super()._apply(fn, recurse)
        w1 = self._part(Experts).w1
        if not w1.is_meta and (w1.device.type, w1.dtype) != (self.plan.device_type, dtype):
            self._plan_for(w1.device)
        return self

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialise as the config says. Under EP or ETP, all ranks call this together."""
        self.router.reset_buffers()
        if not self.config.perform_initialization:
            return
        initializer = Initializer(self.config, self.groups, self.router.weight.device)
        initializer.fill(self.router.weight)
        initializer.fill(self.router.bias)
        for part in self.experts, self.shared_experts, self.latent:
            if part is not None:
                part.initialize(initializer)

    def forward(
        self, x: Tensor, padding_mask: Tensor | None = None, input_ids: Tensor | None = None
    ) -> Tensor:
        """Map x, [seq, batch, hidden] or [tokens, hidden], to a tensor of the same shape.

        `padding_mask`, true for padding, and `input_ids` are [batch, seq] or [tokens].
        """
        require_tokens(x, self.config.hidden_size, self.batch_first)
        x = x.contiguous()
        if torch.is_grad_enabled() and self.training and "moe" in self.plan.recompute:
            return recomputed(
                self._compute, x, padding_mask, input_ids, random=is_random(self.config)
            )
        if not (torch.is_grad_enabled() and self.plan.offload):
            return self._compute(x, padding_mask, input_ids)

        offloader = Offloader(self.plan.offload, self.config.min_offloaded_tensor_size)
        experts = offloader.around_experts(self.experts, self.share.fc1_size)
        try:
            with offloader.around_layer(x):
                return self._compute(x, padding_mask, input_ids, experts)
        finally:
            offloader.release()

    def _compute(
        self,
        x: Tensor,
        padding_mask: Tensor | None,
        input_ids: Tensor | None,
        experts: Compute | None = None,
    ) -> Tensor:
        expert_ids, weights = self.router(x, padding_mask, input_ids)
        rows = autocast(x.flatten(0, -2))
        experts = self.experts if experts is None else experts
        routed = dispatcher(self.plan.dispatcher, self.groups, experts, self.share.held)
        if self.latent is None:
            y = routed(rows, expert_ids, weights)
        else:
            y = self.latent.project_up(routed(self.latent.project_down(rows), expert_ids, weights))
        if (shared := self.shared_experts) is not None:
            recompute = torch.is_grad_enabled() and "shared_experts" in self.plan.recompute
            y = y + (recomputed(shared, rows, random=False) if recompute else shared(rows))
        return y.reshape(x.shape)

    def set_loss_scale(self, scale: float | Tensor) -> None:
        """Weigh the balancing and z losses as the main loss is weighed: by the gradient scaler's
        factor, say, or by one over the number of micro-batches."""
        value = scale.detach().reshape(()) if isinstance(scale, Tensor) else scale
        self._part(Router).losses.scale.data.fill_(value)

    def statistics(self, all_ranks: bool = False) -> Statistics:
        """Losses and tokens per expert since `finish_step`. `all_ranks` makes it a collective."""
        return self._part(Router).statistics(all_ranks)

    def cache_quantized_weights(self) -> None:
        """Quantize the routed experts' weights now, and not again in each pass, until
        `finish_step` or a load. Only FP8 on the Triton backend has a use for it."""
        self._part(Experts).cache_quantized()

    def finish_step(self) -> None:
        """Call once for each optimizer step, on all ranks: updates the router's balancing bias,
        if it has one, clears the statistics, and drops any quantized weights."""
        self._part(Experts).drop_quantized()
        self._part(Router).finish_step()

    def load_megatron_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load the state dict of Megatron's `MoELayer`: this rank's, or the whole layer's."""
        self._part(Experts).drop_quantized()
        megatron.load_state(self, state)

    def megatron_state_dict(self, layout: megatron.Layout | None = None) -> dict[str, Tensor]:
        """This rank's weights under Megatron's names, by default as `moe_grouped_gemm` implies."""
        return megatron.export_state(self, layout)

    def extra_repr(self) -> str:
        return f"layer_number={self.layer_number}, backend={self.plan.backend}"
