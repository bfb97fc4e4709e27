"""What lets Megatron's training code run without a GPU and without Transformer Engine.

Megatron builds its real layer specs. Only the classes of Transformer Engine in them are stand-ins,
with the same parameters in the same order. They compute nothing.
"""

import contextlib
import functools
import importlib
import types
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from tests.megatron_experts.stand_ins import _grouped_linears


def _is_gpu(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


class _OnTheCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), named=None):
        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.Tensor.type and len(args) == 1:
            return function(*args).replace("torch.", "torch.cuda.")
        args = ["cpu" if _is_gpu(value) else value for value in args]
        named = {key: "cpu" if _is_gpu(value) else value for key, value in (named or {}).items()}
        named.pop("pin_memory", None)
        return function(*args, **named)


class FusedAdam(torch.optim.Optimizer):
    """Has the state of Transformer Engine's, which counts steps by group. It moves no weight."""

    def __init__(self, params, lr, weight_decay, betas, eps, **_):
        super().__init__(
            params, {"lr": lr, "weight_decay": weight_decay, "betas": betas, "eps": eps}
        )

    def step(self):
        for group in self.param_groups:
            if group["params"]:
                group["step"] = group.get("step", 0) + 1
            for parameter in group["params"]:
                for moment in ("exp_avg", "exp_avg_sq"):
                    self.state[parameter].setdefault(moment, torch.ones_like(parameter))


@functools.cache
def _engine():
    """The class that tells Megatron's specs which layers to take, and its norm."""
    from megatron.core.models.backends import LocalSpecProvider
    from megatron.core.tensor_parallel import ColumnParallelLinear
    from megatron.core.transformer.moe.experts import TEGroupedMLP

    def norm(config, hidden_size, eps=1e-5, **_):
        kind = getattr(torch.nn, config.normalization)
        return kind(hidden_size, eps, dtype=config.params_dtype)

    class NormAndLinear(ColumnParallelLinear):
        def __init__(self, inputs, outputs, *, config, **rest):
            super().__init__(inputs, outputs, config=config, **rest)
            of_norm = norm(config, inputs).named_parameters()
            first = {f"layer_norm_{name}": parameter for name, parameter in of_norm}
            self._parameters = first | self._parameters

    class Provider(LocalSpecProvider):
        def __init__(self, **_):
            super().__init__()

        def fuse_layernorm_and_linear(self):
            return True

        def column_parallel_layer_norm_linear(self):
            return NormAndLinear

        def core_attention(self):
            return torch.nn.Identity

        def linear(self):
            return ColumnParallelLinear

        def layer_norm(self, *_, **__):
            return _as_class(norm)

        def grouped_mlp_modules(self, *args, **named):
            sequential = super().grouped_mlp_modules(*[False for _ in [*args, *named]])
            if not any([*args, *named.values()]):
                return sequential
            layers = types.SimpleNamespace(**_grouped_linears(), activation_func=None)
            if isinstance(sequential, tuple):  # up to 0.17
                return TEGroupedMLP, layers
            return functools.partial(TEGroupedMLP, submodules=layers)

    return Provider, _as_class(norm)


def _as_class(build):
    """Megatron's specs take a function for a module that is built already."""
    return type("Norm", (), {"__new__": lambda _, *args, **named: build(*args, **named)})


def _patches_of_the_engine():
    provider, norm = _engine()
    layers = {"TESpecProvider": provider, "TENorm": norm}
    adam = {"Adam": FusedAdam}
    names_by_module = {
        "extensions.transformer_engine_spec_provider": layers,
        "models.gpt.gpt_layer_specs": layers,
        "models.gpt.moe_module_specs": layers,
        "transformer.multi_token_prediction": layers
        | {"is_inference_column_parallel_linear": lambda _: False},
        "transformer.transformer_block": {"LayerNormImpl": norm},
        # 0.16 compares with these, which are None without Transformer Engine.
        "transformer.multi_latent_attention": {"TELinear": norm, "TEColumnParallelLinear": norm},
        "models.backends": {"require": lambda *_, **__: None},
        "optimizer": adam | {"USING_PYTORCH_OPTIMIZER": False},
        "optimizer.distrib_optimizer": adam | {"HAVE_APEX_OR_TE": True, "USING_TE_OPTIMIZER": True},
    }
    for module, names in names_by_module.items():
        patched = importlib.import_module(f"megatron.core.{module}")
        yield mock.patch.multiple(patched, create=True, **names)


def _patches_of_grouped_experts():
    """Up to 0.18, only expert parallelism takes their parameters out of the dense buffers."""
    import megatron.core

    base = _grouped_linears()["linear_fc1"].__base__
    adopt = base._adopt

    def as_up_to_0_18(layer, kind, parameter):
        adopt(layer, kind, parameter)
        parameter.allreduce = layer.config.expert_model_parallel_size == 1

    if megatron.core.__version__ < "0.19":
        yield mock.patch.object(base, "_adopt", as_up_to_0_18)


def _patches_of_cuda():
    from megatron.core.tensor_parallel import random

    idle = ["Stream", "stream", "current_stream", "Event", "synchronize", "manual_seed"]
    state = torch.zeros(16, dtype=torch.uint8)
    yield mock.patch.multiple(
        torch.cuda,
        **dict.fromkeys(idle, mock.MagicMock()),
        current_device=lambda: "cpu",
        device_count=lambda: 1,
        get_rng_state=lambda *_, **__: state,
        set_rng_state=lambda *_: None,
        is_current_stream_capturing=lambda: False,
    )
    yield mock.patch.multiple(
        random,
        _set_cuda_rng_state=lambda *_, **__: None,
        _get_cuda_rng_state=lambda *_, **__: state,
    )


@contextlib.contextmanager
def as_if_on_a_gpu():
    with contextlib.ExitStack() as stack:
        for patch in [
            *_patches_of_cuda(),
            *_patches_of_the_engine(),
            *_patches_of_grouped_experts(),
        ]:
            stack.enter_context(patch)
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(_OnTheCpu())
        yield
