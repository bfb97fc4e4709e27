"""Transformer Engine without its kernels.

Its own constructors make and mark the parameters, and the marks decide how Megatron reduces and
counts their gradients. Only the forward passes are replaced, with plain torch.
"""

import contextlib
import os
import sys
from unittest import mock

import torch
from torch.distributed.nn.functional import all_gather
from torch.nn import functional as F


def load():
    os.environ["NVTE_PROJECT_BUILDING"] = "1"  # so that it looks for no shared library
    kernels = mock.MagicMock(__all__=["get_cudnn_version"], get_cudnn_version=lambda: 91000)
    sys.modules["transformer_engine_torch"] = kernels
    sys.modules["transformer_engine.pytorch.onnx_extensions"] = mock.MagicMock()
    import transformer_engine.common

    transformer_engine.common.load_framework_extension = lambda framework: None
    import transformer_engine.pytorch as te

    # Megatron then takes torch's Adam, and its own code for norms.
    sys.modules["transformer_engine.pytorch.optimizers"] = None
    te.Linear.forward = _linear
    te.LayerNormLinear.forward = _norm_and_linear
    te.GroupedLinear.forward = _grouped_linear
    te.RMSNorm.forward = lambda self, x: _rms_norm(x, self.weight, self.eps)
    te.LayerNorm.forward = lambda self, x: F.layer_norm(x, x.shape[-1:], self.weight, self.bias)
    te.DotProductAttention.forward = _attention
    te.distributed._get_cuda_rng_state = te.distributed._set_cuda_rng_state = mock.Mock()
    # FP8 chooses Megatron's paths, and rounds nothing.
    te.fp8_autocast = lambda *args, **kwargs: contextlib.nullcontext()
    te.Fp8Padding.forward = lambda self, x, counts: (x, counts)
    te.Fp8Unpadding.forward = lambda self, x, counts: x


def _rms_norm(x, weight, eps):
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def _linear(self, x, **_):
    from megatron.core.tensor_parallel import mappings

    group = self.tp_group
    if self.parallel_mode == "column" and self.sequence_parallel:
        x = mappings.gather_from_sequence_parallel_region(x, group=group)
    elif self.parallel_mode == "column":
        x = mappings.copy_to_tensor_model_parallel_region(x, group=group)
    y = F.linear(x, self.weight)
    if self.parallel_mode == "row" and self.sequence_parallel:
        y = mappings.reduce_scatter_to_sequence_parallel_region(y, group=group)
    elif self.parallel_mode == "row":
        y = mappings.reduce_from_tensor_model_parallel_region(y, group=group)
    if self.return_bias:
        return y, self.bias
    return y + self.bias if self.use_bias else y


def _norm_and_linear(self, x, **_):
    normed = _rms_norm(x, self.layer_norm_weight, self.eps)
    return _linear(self, normed)


def _grouped_linear(self, x, counts, **_):
    experts = range(self.num_gemms)
    weights = [getattr(self, f"weight{expert}") for expert in experts]
    biases = [getattr(self, f"bias{expert}") for expert in experts]
    added = biases if self.apply_bias else [None] * self.num_gemms
    y = torch.cat(list(map(F.linear, x.split(list(counts)), weights, added)))
    return (y, biases) if self.return_bias else y


def positions(length, rank, ranks):
    """Of the tokens that a context-parallel rank holds: an early chunk, and its mirror image."""
    chunks = torch.arange(length).chunk(2 * ranks)
    return torch.cat([chunks[rank], chunks[-1 - rank]])


def _attention(self, query, key, value, mask, **_):
    """Causal. The tensors are [tokens, batch, heads, channels]."""
    of_queries = of_keys = torch.arange(len(query))
    if group := self.cp_group:
        key, value = (torch.cat(all_gather(x.contiguous(), group)) for x in (key, value))
        held = [positions(len(key), rank, group.size()) for rank in range(group.size())]
        of_queries, of_keys = held[group.rank()], torch.cat(held)
    query, key, value = (x.permute(1, 2, 0, 3) for x in (query, key, value))
    visible = of_queries[:, None] >= of_keys
    y = F.scaled_dot_product_attention(query, key, value, visible, enable_gqa=True)
    return y.permute(2, 0, 1, 3).flatten(2)
