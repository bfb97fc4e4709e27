"""Megatron's own `MoELayer`, made to run on a CPU without Transformer Engine."""

import contextlib
import types
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.layer.cases import BASE
from tests.layer.worlds import local_world


@contextlib.contextmanager
def megatron_on_cpu(folder):
    from megatron.core import parallel_state
    from megatron.core.tensor_parallel import layers
    from megatron.core.transformer.moe import moe_layer, moe_utils

    one_generator = types.SimpleNamespace(fork=lambda name: contextlib.nullcontext())
    with (
        local_world(folder),
        pytest.MonkeyPatch.context() as patch,
        torch.compiler.set_stance("force_eager"),
    ):
        patch.setattr(torch.cuda, "current_device", lambda: "cpu")
        for name in "Stream", "stream", "current_stream":
            patch.setattr(torch.cuda, name, mock.MagicMock())
        patch.setattr(layers, "reduce_from_tensor_model_parallel_region", lambda x, group: x)
        patch.setattr(moe_utils, "get_cuda_rng_tracker", lambda: one_generator)
        patch.setattr(moe_layer, "HAVE_TE", True)
        patch.setattr(moe_layer, "TELinear", _Linear)
        patch.setattr(moe_layer, "TENorm", _Norm)
        parallel_state.initialize_model_parallel()
        try:
            yield
        finally:
            parallel_state.destroy_model_parallel()


def megatron_layer(edit):
    from megatron.core import activations
    from megatron.core.fusions.fused_bias_geglu import quick_gelu
    from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
    from megatron.core.transformer import TransformerConfig

    values = BASE | edit | {"use_cpu_initialization": True}
    functions = vars(F) | {"squared_relu": activations.squared_relu, "quick_gelu": quick_gelu}
    values["activation_func"] = functions.get(values["activation_func"], values["activation_func"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        config = TransformerConfig(**values)
        spec = get_moe_module_spec(use_te=False, num_experts=8, moe_grouped_gemm=False)
        return spec(config=config, layer_number=1)


def finish_step(layer):
    """What Megatron's trainer does to a router once the gradients of a step are in."""
    from megatron.core.distributed.finalize_model_grads import (
        _update_router_expert_bias,
        _update_router_qb_beta,
        reset_model_temporary_tensors,
    )

    _update_router_expert_bias([layer], layer.config)
    _update_router_qb_beta([layer], layer.config)
    reset_model_temporary_tensors(layer.config, [layer])


class _Linear(nn.Linear):
    def __init__(self, inputs, outputs, *, bias, **_):
        super().__init__(inputs, outputs, bias)

    def forward(self, x):
        return super().forward(x), None


class _Norm(nn.Module):
    def __init__(self, config, hidden_size, eps):
        super().__init__()
        self.eps, self.offset = eps, float(config.layernorm_zero_centered_gamma)
        self.weight = nn.Parameter(torch.ones(hidden_size))
        centered = config.normalization == "LayerNorm"
        self.bias = nn.Parameter(torch.zeros(hidden_size)) if centered else None

    def forward(self, x):
        if self.bias is not None:
            x = x - x.mean(-1, keepdim=True)
        y = x / (x.square().mean(-1, keepdim=True) + self.eps).sqrt() * (self.weight + self.offset)
        return y if self.bias is None else y + self.bias
