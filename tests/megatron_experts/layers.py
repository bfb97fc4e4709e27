"""Megatron's `MoELayer` with its own experts and with ours, on the GPU or on a CPU."""

import contextlib
import functools
import re
import types
import typing
import warnings
from unittest import mock

import pytest
import torch
import typing_extensions
from torch.nn import functional as F

import moeconf_kernels
from tests.fused.problems import TOLERANCE, assert_close
from tests.layer.worlds import local_world

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BASE = {
    "num_layers": 1,
    "num_attention_heads": 2,
    "hidden_size": 32,
    "moe_ffn_hidden_size": 24,
    "num_moe_experts": 4,
    "moe_router_topk": 2,
    "moe_token_dispatcher_type": "alltoall",
    "activation_func": "silu",
    "gated_linear_unit": True,
    "add_bias_linear": False,
    "init_method_std": 0.3,
    "use_cpu_initialization": True,
}


@contextlib.contextmanager
def megatron_state(**sizes):
    """Megatron's process groups, in a world that exists already."""
    typing.override = typing_extensions.override
    with (
        warnings.catch_warnings(),
        pytest.MonkeyPatch.context() as patch,
        torch.compiler.set_stance("force_eager"),
    ):
        warnings.simplefilter("ignore")
        from megatron.core import parallel_state
        from megatron.core.tensor_parallel import layers
        from megatron.core.transformer.moe import moe_utils, token_dispatcher

        if DEVICE.type == "cpu":
            patch.setattr(torch.cuda, "current_device", lambda: "cpu")
            for name in "Stream", "stream", "current_stream", "Event", "synchronize":
                patch.setattr(torch.cuda, name, mock.MagicMock())
            # Megatron turns its splits into arrays only as it fetches them from a GPU.
            patch.setattr(token_dispatcher, "maybe_move_tensor_to_cpu", _as_if_fetched)
        # Its sequential experts add their bias in place, to a view that autograd protects.
        reduce = layers.reduce_from_tensor_model_parallel_region
        patch.setattr(
            layers, reduce.__name__, lambda *args, **named: reduce(*args, **named).clone()
        )
        generator = types.SimpleNamespace(fork=lambda name: contextlib.nullcontext())
        patch.setattr(moe_utils, "get_cuda_rng_tracker", lambda: generator, raising=False)
        if not hasattr(moe_utils, "te_general_gemm"):  # 0.16 without Transformer Engine
            patch.setattr(moe_utils, "te_general_gemm", None, raising=False)
        parallel_state.initialize_model_parallel(**sizes)
        try:
            yield
        finally:
            parallel_state.destroy_model_parallel()


@contextlib.contextmanager
def one_rank(folder):
    """gloo crashes in the distributed optimizer's collectives on a GPU."""
    backend = "gloo" if DEVICE.type == "cpu" else "cpu:gloo,cuda:nccl"
    with local_world(folder, backend=backend), megatron_state():
        yield


def _as_if_fetched(tensor, as_numpy=False, **_):
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


def registration_undone():
    """At the end of this block."""
    from megatron.core.transformer.moe.moe_layer import MoELayer

    methods = {name: getattr(MoELayer, name) for name in ("__init__", "set_layer_number")}
    return mock.patch.multiple(MoELayer, **methods)


@contextlib.contextmanager
def registered():
    with registration_undone():
        moeconf_kernels.register_megatron()
        yield


def megatron_config(**edit):
    from megatron.core.activations import squared_relu
    from megatron.core.fusions.fused_bias_geglu import quick_gelu
    from megatron.core.transformer import TransformerConfig

    values = BASE | edit
    if missing := values.keys() - TransformerConfig.__dataclass_fields__.keys():
        pytest.skip(f"this release has no {missing}")
    functions = vars(F) | {"squared_relu": squared_relu, "quick_gelu": quick_gelu}
    values["activation_func"] = functions[values["activation_func"]]
    return TransformerConfig(**values)


def moe_spec():
    from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec

    return get_moe_module_spec(use_te=False, num_experts=4, moe_grouped_gemm=False)


def layer_with(experts):
    from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules

    return functools.partial(MoELayer, submodules=MoESubmodules(experts=experts))


def build(config, fused, seed=0, spec=None, number=1):
    from megatron.core.transformer.spec_utils import ModuleSpec, build_module

    spec = spec or moe_spec()
    torch.manual_seed(seed)
    with registered() if fused else contextlib.nullcontext():
        layer = build_module(spec, config) if isinstance(spec, ModuleSpec) else spec(config=config)
        layer.set_layer_number(number)
    for name, parameter in sorted(parameters_of(layer).items()):
        if "bias" in name:
            parameter.data.normal_()
    return layer.to(DEVICE)


def pair(**edit):
    """An unregistered layer and a registered one. They start from the same values."""
    return tuple(build(megatron_config(**edit), fused) for fused in (False, True))


def parameters_of(layer):
    """Under the grouped experts' names."""
    return {
        re.sub(r"local_experts\.(\d+)\.(.*)", r"\2\1", name): parameter
        for name, parameter in layer.named_parameters()
    }


def in_ddp(layer, **settings):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

    return DistributedDataParallel(layer.config, DistributedDataParallelConfig(**settings), layer)


def step(layer, seed=0, tokens=11):
    """Forward and backward. Returns the output and the input's gradient."""
    generator = torch.Generator().manual_seed(100 * seed + torch.distributed.get_rank())
    values = torch.randn(2, tokens, 2, layer.config.hidden_size, generator=generator)
    x, grad_y = values.to(DEVICE, layer.config.params_dtype)
    y, _ = layer(x.requires_grad_())
    y.backward(grad_y)
    return {"y": y.detach(), "x": x.grad}


def gradients(layer, kind="grad"):
    return {name: getattr(each, kind) for name, each in parameters_of(layer).items()}


def assert_same(found, expected, dtype=torch.float32):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert_close(found[name].detach(), tensor.detach().float(), 2 * TOLERANCE[dtype], name)


def is_fused(layer):
    """Whether the kernels ran the last forward pass."""
    return all(moeconf_kernels.megatron.ran_fused(layer).values())


@contextlib.contextmanager
def one_warning(match):
    """Of a fallback, whatever earlier tests have warned of."""
    from moeconf_kernels.megatron.notices import warn_of_fallback

    warn_of_fallback.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    (message,) = [str(each.message) for each in caught if "moeconf" in str(each.message)]
    assert re.search(match, message), message
