"""Lets code that names CUDA run on the CPU."""

import logging
import sys
import typing
import warnings
from unittest import mock

import torch
import typing_extensions
from torch.distributed.device_mesh import DeviceMesh

_IDLE = """
    Stream stream current_stream default_stream Event synchronize set_device manual_seed empty_cache
    nvtx
""".split()  # noqa: SIM905
_mesh_from_group = DeviceMesh.from_group


class CpuAsCuda(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        if function is torch.device and str(args[0]).startswith("cuda"):
            return torch.device("cpu")
        if function is torch.Tensor.cuda:
            return args[0]
        result = function(*args, **kwargs)
        if function is torch.Tensor.type and isinstance(result, str):
            return result.replace("torch.", "torch.cuda.")  # the optimizers check this name
        return result


def stand_in_for_cuda():
    """For the rest of this process."""
    # 0.21 is written for Python 3.12, whose `warn` has more arguments too.
    typing.override = typing_extensions.override
    warnings.warn = lambda *args, **kwargs: None
    warnings.simplefilter("ignore")
    for name in _IDLE:
        setattr(torch.cuda, name, mock.MagicMock())
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.get_device_properties = lambda device=None: mock.Mock(major=9, minor=0)
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    torch.cuda.get_rng_state = lambda device=None: torch.get_rng_state()
    sys.modules["fused_weight_gradient_mlp_cuda"] = mock.Mock(wgrad_gemm_accum_fp32=_accumulate)
    DeviceMesh.from_group = _mesh_on_the_cpu
    torch.compiler.set_stance("force_eager")
    torch.set_num_threads(1)


def _mesh_on_the_cpu(group, device_type, *args, **kwargs):
    return _mesh_from_group(group, "cpu", *args, **kwargs)


def _accumulate(inputs, output_gradients, main_grad):
    """Apex's kernel for gradient_accumulation_fusion."""
    main_grad += output_gradients.T @ inputs


def mend_megatron():
    """The few places where Megatron needs a GPU. None of them touches a gradient's value."""
    from megatron.core.tensor_parallel import layers, random
    from megatron.core.transformer.experimental_attention_variant import dsa
    from megatron.core.transformer.moe import moe_utils, token_dispatcher

    random._get_cuda_rng_state = lambda *args, **kwargs: torch.get_rng_state()
    random._set_cuda_rng_state = lambda *args, **kwargs: None
    token_dispatcher.maybe_move_tensor_to_cpu = _as_if_fetched
    moe_utils.te_general_gemm = None
    dsa.rotate_activation = lambda x: x  # it turns queries and keys alike
    layers.get_dummy_wgrad = lambda shape, dtype, zero=False: torch.zeros(shape, dtype=dtype)
    logging.disable(logging.WARNING)


def _as_if_fetched(tensor, as_numpy=False, **_):
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor
