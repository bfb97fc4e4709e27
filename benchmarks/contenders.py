"""The shapes that are measured, and the implementations that are measured on them."""

import dataclasses
import functools
import importlib
import os
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.measure import Step
from moeconf_kernels import fused_experts

Experts = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
"""Has the arguments of `fused_experts`."""


class Shape(NamedTuple):
    tokens: int
    hidden: int
    intermediate: int
    experts: int
    top_k: int


MODEL_SHAPES = {
    "Qwen3-30B-A3B": Shape(16384, 2048, 768, 128, 8),
    "OLMoE": Shape(16384, 2048, 1024, 64, 8),
    "Qwen3.5-35B-A3B": Shape(16384, 2048, 512, 256, 8),
    "Qwen3-235B-A22B": Shape(16384, 4096, 1536, 128, 8),
    "Mixtral-8x7B": Shape(8192, 4096, 14336, 8, 2),
    "DeepSeek-V2-Lite": Shape(12000, 2048, 1408, 64, 6),
    "gpt-oss-20b": Shape(8192, 2880, 2880, 32, 4),
}
RANK_SHAPES = {
    "Qwen3-235B-A22B/rank": Shape(32768, 4096, 1536, 8, 1),
    "DeepSeek-V3/rank": Shape(32768, 7168, 2048, 8, 1),
}
"""What one rank computes under expert parallelism: few experts, and one for each row."""
SHAPES = MODEL_SHAPES | RANK_SHAPES


@dataclasses.dataclass
class Inputs:
    x: Tensor
    w1: Tensor
    w2: Tensor
    expert_ids: Tensor
    weights: Tensor
    grad_y: Tensor

    def forward(self, experts: Experts) -> Tensor:
        return experts(self.x, self.w1, self.w2, self.expert_ids, self.weights)

    def step(self, experts: Experts) -> tuple[Tensor, ...]:
        """The output and all four gradients."""
        y, leaves = self.forward(experts), (self.x, self.w1, self.w2, self.weights)
        return y.detach(), *torch.autograd.grad(y, leaves, self.grad_y)


def make_inputs(shape: Shape, skewed: bool = False) -> Inputs:
    """Routing is the top-k of Gaussian logits, or drawn by Zipf's law without replacement."""
    torch.manual_seed(0)
    tokens, hidden, intermediate, experts, top_k = shape
    scores, expert_ids = torch.randn(tokens, experts, device="cuda").topk(top_k)
    if skewed:
        popularity = 1 / (1 + torch.randperm(experts, device="cuda"))
        expert_ids = torch.multinomial(popularity.expand(tokens, -1), top_k)
    return Inputs(
        _normal(tokens, hidden).requires_grad_(),
        _normal(experts, 2 * intermediate, hidden, scale=hidden**-0.5).requires_grad_(),
        _normal(experts, hidden, intermediate, scale=intermediate**-0.5).requires_grad_(),
        expert_ids,
        scores.softmax(dim=-1).bfloat16().requires_grad_(),
        _normal(tokens, hidden),
    )


def bound_gemms(shape: Shape, inputs: Inputs) -> dict[str, Step]:
    """The six GEMMs as `torch.bmm` on perfectly even experts, in the order of our kernels."""
    rows = round(shape.tokens * shape.top_k / shape.experts)
    x, grad_y = (_normal(shape.experts, rows, shape.hidden) for _ in range(2))
    activated, grad_preact = (_normal(shape.experts, rows, n * shape.intermediate) for n in (1, 2))
    w1, w2 = inputs.w1.detach(), inputs.w2.detach()
    return {
        "fc1": lambda: torch.bmm(x, w1.mT),
        "fc2": lambda: torch.bmm(activated, w2.mT),
        "fc2 dgrad": lambda: torch.bmm(grad_y, w2),
        "fc2 wgrad": lambda: torch.bmm(grad_y.mT, activated),
        "fc1 dgrad": lambda: torch.bmm(grad_preact, w1),
        "fc1 wgrad": lambda: torch.bmm(grad_preact.mT, x),
    }


def _normal(*shape: int, scale: float = 1.0) -> Tensor:
    return torch.empty(shape, device="cuda", dtype=torch.bfloat16).normal_(0, scale)


def llamafactory(x: Tensor, w1: Tensor, w2: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
    kernels = "llamafactory.v1.plugins.model_plugins.kernels.ops.mlp.cuda_fused_moe"
    function = importlib.import_module(kernels).TritonFusedMoeFunction
    return function.apply(len(w1), weights, expert_ids, x, w1, w2)


def grouped_mm(x: Tensor, w1: Tensor, w2: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
    return torch.func.functional_call(
        _transformers_experts(len(w1)),
        {"gate_up_proj": w1, "down_proj": w2},
        (x, expert_ids, weights),
    )


@functools.cache
def _transformers_experts(experts: int) -> torch.nn.Module:
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

    config = qwen.Qwen3MoeConfig(num_experts=experts, experts_implementation="grouped_mm")
    with torch.device("meta"):
        return qwen.Qwen3MoeExperts(config)


def sonicmoe(x: Tensor, w1: Tensor, w2: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
    """What its `moe_TC_softmax_topk_layer` runs once it has chosen the experts."""
    sonic = importlib.import_module("sonicmoe.functional")
    swiglu = sonic.ActivationType.SWIGLU
    (tokens, top_k), experts = expert_ids.shape, len(w1)
    ids, slots = expert_ids.int(), tokens * top_k
    counts, offsets, *tables = (ids.new_empty(n) for n in (experts, experts + 1, *[slots] * 3))
    sonic.TC_topk_router_metadata_triton(ids, experts, counts, offsets, *tables)
    routing = *tables, None, False, swiglu
    w1, w2 = w1.permute(1, 2, 0), w2.permute(1, 2, 0)
    inference, concatenated = False, True
    outputs = sonic._UpProjection.apply(
        x, w1, None, offsets, slots, top_k, *routing, inference, concatenated
    )
    scores = weights.float()
    return sonic._DownProjection.apply(*outputs, w2, None, scores, offsets, tokens, top_k, *routing)


def portable(x: Tensor, w1: Tensor, w2: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
    """The backward pass stays on the family that ran forward."""
    before = os.environ.get("MOECONF_KERNELS", "auto")
    os.environ["MOECONF_KERNELS"] = "portable"
    try:
        return fused_experts(x, w1, w2, expert_ids, weights)
    finally:
        os.environ["MOECONF_KERNELS"] = before


CONTENDERS: dict[str, Experts] = {
    "moeconf": fused_experts,
    "portable": portable,
    "SonicMoE": sonicmoe,
    "LlamaFactory": llamafactory,
    "grouped_mm": grouped_mm,
}
