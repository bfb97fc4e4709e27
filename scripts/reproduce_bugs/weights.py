"""The same weights in any layout: a rank's parameter is a slice of the one-rank model's."""

import re
import zlib

import torch
from megatron.core import parallel_state

_LAYER = r"(?<=^decoder\.layers\.)\d+"
_SEQUENTIAL_EXPERT = r"local_experts\.(\d+)\.(.+)"
_GROUPED_EXPERT = r"(?<=weight)\d+$"


def whole_name(name, model):
    """The name that a rank's parameter has in the one-rank model, with grouped experts."""
    layers, config = model.decoder.layers, model.config
    name = re.sub(_LAYER, lambda found: str(layers[int(found[0])].layer_number - 1), name)
    per_rank = config.num_moe_experts // config.expert_model_parallel_size
    first = parallel_state.get_expert_model_parallel_rank() * per_rank
    name = re.sub(_SEQUENTIAL_EXPERT, r"\2\1", name)
    return re.sub(_GROUPED_EXPERT, lambda found: str(first + int(found[0])), name)


def own_part(name, whole, shape):
    """This rank's part of a tensor that has the shape of the whole parameter."""
    ranks = [parallel_state.get_tensor_model_parallel_rank()] * 2
    if ".experts." in name:
        ranks = [parallel_state.get_expert_tensor_parallel_rank()] * 2
    if whole.ndim == 3:  # an adapter for each expert
        ranks.insert(0, parallel_state.get_expert_model_parallel_rank())
    for axis, size in enumerate(shape):
        if size != whole.shape[axis]:
            whole = whole.narrow(axis, ranks[axis] * size, size)
    return whole


def set_weights(model, shapes):
    """`shapes` are those of the whole parameters."""
    for local_name, parameter in model.named_parameters():
        name = whole_name(local_name, model)
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        whole = 0.2 * torch.randn(shapes.get(name, parameter.shape), generator=generator)
        if "norm" in name:
            whole += 1
        parameter.data.copy_(own_part(name, whole, parameter.shape))


def of(model):
    named = model.named_parameters()
    return {whole_name(name, model): each.detach().float().clone() for name, each in named}


def watch_weights(model):
    """The result fills with the weights that a forward pass uses, gathered if they are sharded."""
    values = {}

    def note(path, module):
        for name, parameter in module.named_parameters(path, recurse=False):
            values[whole_name(name, model)] = parameter.detach().float().clone()

    for path, module in model.named_modules():
        module.register_forward_hook(lambda module, *_, path=path: note(path, module), prepend=True)
    return values
