"""How far a layer's routed experts are from the same experts in float32."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from moeconf_kernels.layer.experts import Experts
from moeconf_kernels.reference import reference_experts

_GRADIENT_SIZE = 2**-4  # well within float16, also when summed over many tokens


def expert_errors(experts: Experts, x: Tensor, ids: Tensor, weights: Tensor) -> dict[str, float]:
    """Relative errors, in the Frobenius norm, of the output and of each gradient.

    The routing is given: in another precision the router would break near ties differently.
    The reference takes one expert at a time, so the weights are never held in float32 all at once.
    """
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    leaves = {"x": x, "routing weights": weights, **dict(experts.named_parameters())}
    y = experts(x, ids, weights)
    grad_y = torch.randn_like(y) * _GRADIENT_SIZE
    found = dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), grad_y), strict=True))
    found["output"] = y.detach()

    by_token = ("output", "x", "routing weights")
    expected = {name: torch.zeros_like(found[name], dtype=torch.float32) for name in by_token}
    squares: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, device=x.device))
    for expert in range(experts.share.held):
        tokens, columns = (ids == expert).nonzero(as_tuple=True)
        exact = _one_expert(experts, expert, x[tokens], weights[tokens, columns], grad_y[tokens])
        expected["routing weights"][tokens, columns] = exact.pop("routing weights")
        for name in "output", "x":
            expected[name].index_add_(0, tokens, exact.pop(name))
        for name, grad in exact.items():
            squares[name] += _squares(found[name][expert], grad[0])
    pairs = {name: _squares(found[name], expected[name]) for name in by_token} | squares
    return {name: _relative(*pair.tolist()) for name, pair in pairs.items()}


def _one_expert(
    experts: Experts, expert: int, x: Tensor, weights: Tensor, grad_y: Tensor
) -> dict[str, Tensor]:
    own = {name: stacked[expert, None] for name, stacked in experts.named_parameters()}
    given = {"x": x, "routing weights": weights, **own}
    leaves = {name: tensor.detach().float().requires_grad_() for name, tensor in given.items()}
    rows, scale = experts.weighted_input(leaves["x"], leaves["routing weights"][:, None])
    y = reference_experts(
        rows,
        leaves["w1"],
        leaves["w2"],
        torch.zeros_like(scale, dtype=torch.int64),
        scale,
        b1=leaves.get("b1"),
        b2=leaves.get("b2"),
        activation=experts.activation,
    )
    grads = torch.autograd.grad(y, list(leaves.values()), grad_y.float())
    return dict(zip(leaves, grads, strict=True)) | {"output": y.detach()}


def _squares(found: Tensor, expected: Tensor) -> Tensor:
    return torch.stack([(found - expected).square().sum(), expected.square().sum()])


def _relative(error: float, size: float) -> float:
    return math.sqrt(error / size if size else error)
