"""Checks of the layer's arguments. None of them reads a tensor's values."""

import torch
from torch import Tensor


def require_tokens(x: Tensor, hidden: int, batch_first: bool) -> None:
    if x.dim() not in (2, 3) or x.shape[-1] != hidden:
        order = "batch, seq" if batch_first else "seq, batch"
        raise ValueError(
            f"x has shape {list(x.shape)}; expected [{order}, {hidden}] or [tokens, {hidden}]"
        )
    if not x.is_floating_point():
        raise TypeError(f"x is {x.dtype}; expected hidden states of a floating-point dtype")


def require_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the layer is on {device}")


def require_dtype(x: Tensor, weight: Tensor) -> None:
    if x.dtype != weight.dtype:
        raise TypeError(
            f"x is {x.dtype}, but the layer's weights are {weight.dtype}; "
            "cast one of them, or run under torch.autocast"
        )


def per_token(name: str, values: Tensor | None, x: Tensor, batch_first: bool) -> Tensor | None:
    """Turn a mask or ids, [batch, seq] in either layout of `x`, into [seq, batch]."""
    if values is None:
        return None
    require_device(name, values, x.device)
    expected = x.shape[:-1] if x.dim() == 2 or batch_first else (x.shape[1], x.shape[0])
    if values.shape != expected:
        layout = "tokens" if x.dim() == 2 else "batch, seq"
        raise ValueError(
            f"{name} has shape {list(values.shape)}; expected [{layout}] = {list(expected)}"
        )
    return values.unsqueeze(1) if x.dim() == 2 else values.T


def autocast(tensor: Tensor) -> Tensor:
    """What autocast, if it is on, would hand to a GEMM."""
    kind = tensor.device.type
    if torch.is_autocast_enabled(kind) and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(kind))
    return tensor
