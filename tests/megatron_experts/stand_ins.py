"""Transformer Engine's linear layers as far as the kernels meet them, in plain torch.

They go by the names of Megatron's subclasses. Their own forward pass has no FP8, no fused
accumulation and no delay: it is the plain result that the kernels must match.
"""

import collections
import contextlib
import functools
import sys
import types
from unittest import mock

import torch
from torch.nn import functional as F

from tests.megatron_experts.layers import layer_with

MEGATRONS = "megatron.core.extensions.transformer_engine"


class Store(collections.deque):
    """Its `WeightGradStore`."""

    enabled = False

    def delay_wgrad_compute(self):
        return self.enabled

    def put(self, tensors, function):
        self.append((tensors, function))

    def pop(self):
        tensors, function = self.popleft()
        return function(*tensors), tensors


class BaseModule(torch.nn.Module):
    def set_up(self, config):
        self.is_first_microbatch, self.fp8, self._fp8_workspaces = True, False, {}
        self.fuse_wgrad_accumulation = config.gradient_accumulation_fusion
        self.wgrad_store, self.reduce_hooks = Store(), []
        self.wgrad_store.enabled = config.delay_wgrad_compute
        self.extra_state = torch.empty(0, dtype=torch.uint8)
        for parameter in self.parameters():
            parameter.skip_backward_post_hook = config.delay_wgrad_compute

    def init_fp8_metadata(self, num_gemms=1):
        self.fp8 = STATE.recipe is not None

    def get_extra_state(self):
        return self.extra_state

    def set_extra_state(self, state):
        if state is not None:
            self.extra_state = state

    def register_wgrad_accumulation_and_reduce_hooks(self, hook):
        self.reduce_hooks.append(hook)

    def take_gradients(self, weights, of_weights, biases, of_biases):
        if not self.fuse_wgrad_accumulation:
            for weight, gradient in zip(weights, of_weights, strict=True):
                weight.grad = gradient
        for bias, gradient in zip(biases, of_biases, strict=False):
            if bias.grad is None:
                bias.grad = gradient
        for hook in self.reduce_hooks:
            hook()


class State:
    """Its `FP8GlobalStateManager`."""

    recipe = None
    calibrating = False

    def is_fp8_enabled(self):
        return self.recipe is not None

    def is_fp8_calibration(self):
        return self.calibrating

    def get_fp8_recipe(self):
        return self.recipe


STATE = State()


class Float8BlockScaling(types.SimpleNamespace):
    def __init__(self, power_2_scale=True, **edit):
        operand = types.SimpleNamespace(power_2_scale=power_2_scale, amax_epsilon=0.0)
        self.fp8_quant_fwd_inp = self.fp8_quant_fwd_weight = self.fp8_quant_bwd_grad = operand
        self.x_block_scaling_dim = self.grad_block_scaling_dim = 1
        self.w_block_scaling_dim = 2
        self.fp8_format = types.SimpleNamespace(name="E4M3")
        vars(self).update(edit)


def autocast(recipe):
    return mock.patch.object(STATE, "recipe", recipe)


@contextlib.contextmanager
def imported():
    base = types.SimpleNamespace(
        TransformerEngineBaseModule=BaseModule, FP8GlobalStateManager=STATE
    )
    name = "transformer_engine.pytorch.module.base"
    before, sys.modules[name] = sys.modules.get(name), base
    try:
        yield
    finally:
        del sys.modules[name]
        if before:
            sys.modules[name] = before


def _as_megatrons(name, base, **members):
    return type(name, (base,), {"__module__": MEGATRONS, **members})


@functools.cache
def _grouped_linears():
    from moeconf_kernels.megatron.linear import GroupedLinear

    class TEGroupedLinear(BaseModule):
        add_expert, _adopt, _all = (
            GroupedLinear.add_expert,
            GroupedLinear._adopt,
            GroupedLinear._all,
        )
        sharded_state_dict = GroupedLinear.sharded_state_dict
        fake_quantizes = False

        def __init__(self, count, inputs, outputs, *, config, init_method, pg_collection, **rest):
            super().__init__()
            self.config, self.groups, self.whole_shape = config, pg_collection, (outputs, inputs)
            self.num_gemms, self.use_bias, self.delay_wgrad_compute = 0, rest["bias"], False
            self.returns_bias = rest["skip_bias_add"] and self.use_bias
            for _ in range(count):
                self.add_expert(init_method)
            self.set_up(config)

        def _get_weight_tensors(self):
            """As slime writes it into Megatron's source."""
            weights = self._all("weight")
            if self.fake_quantizes:
                return [w + ((4 * w).round() / 4 - w).detach() for w in weights]
            return weights

        def forward(self, x, counts):
            biases = self._all("bias") if self.use_bias else None
            added = [None] * self.num_gemms if self.returns_bias or not biases else biases
            parts = map(F.linear, x.split(counts), self._get_weight_tensors(), added)
            return torch.cat(list(parts)), biases if self.returns_bias else None

        def backward_dw(self):
            if self.wgrad_store:
                (_, of_biases, _), tensors = self.wgrad_store.pop()
                biases = self._all("bias") if self.use_bias else []
                self.take_gradients(self._all("weight"), tensors[2], biases, of_biases)

        def _load_from_state_dict(self, state, prefix, *rest):
            for expert in range(1, self.num_gemms):
                state.pop(f"{prefix}_extra_state{expert}", None)
            super()._load_from_state_dict(state, prefix, *rest)

    return {
        "linear_fc1": _as_megatrons("TEColumnParallelGroupedLinear", TEGroupedLinear, split=0),
        "linear_fc2": _as_megatrons("TERowParallelGroupedLinear", TEGroupedLinear, split=1),
    }


class TELinear(BaseModule):
    def __init__(self, inputs, outputs, *, config, init_method, bias, **_):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(outputs, inputs, dtype=config.params_dtype))
        init_method(self.weight.data)
        self.bias = torch.nn.Parameter(self.weight.new_zeros(outputs)) if bias else None
        self.set_up(config)

    def forward(self, x):
        return F.linear(x, self.weight), self.bias

    def backward_dw(self):
        if self.wgrad_store.enabled:
            (of_weight, of_bias), _ = self.wgrad_store.pop()
            biases = [] if self.bias is None else [self.bias]
            self.take_gradients([self.weight], [of_weight], biases, [of_bias])


def _spec(experts, linears):
    from megatron.core.transformer.spec_utils import ModuleSpec

    submodules = types.SimpleNamespace(**linears, activation_func=None)
    return layer_with(ModuleSpec(module=experts, submodules=submodules))


def grouped_spec():
    """Megatron's own `TEGroupedMLP`."""
    from megatron.core.transformer.moe.experts import TEGroupedMLP

    return _spec(TEGroupedMLP, _grouped_linears())


def sequential_spec():
    from megatron.core.transformer.moe.experts import SequentialMLP

    names = {"linear_fc1": "TEColumnParallelLinear", "linear_fc2": "TERowParallelLinear"}
    return _spec(SequentialMLP, {key: _as_megatrons(name, TELinear) for key, name in names.items()})
