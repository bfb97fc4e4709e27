"""Random expert problems, and their comparison with the float32 reference."""

import dataclasses

import torch

from moeconf_kernels import (
    Activation,
    LoRA,
    PackedExperts,
    fused_experts,
    pack_experts,
    reference_experts,
)

# Relative error of the whole tensor. The worst element may be WORST times as far off.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
WORST = 12
SWIGLU = Activation()
FACTORS = ("lora1_a", "lora1_b", "lora2_a", "lora2_b")
SCALES = {"lora1": 2, "lora2": 0.75}


@dataclasses.dataclass
class Problem:
    tensors: dict
    """The differentiable arguments."""
    expert_ids: torch.Tensor
    activation: object
    grad_y: torch.Tensor

    def arguments(self, tensors=None):
        named = dict(tensors or self.tensors)
        for name, scale in SCALES.items():
            if f"{name}_a" in named:
                named[name] = LoRA(named.pop(f"{name}_a"), named.pop(f"{name}_b"), scale)
        return named | {"expert_ids": self.expert_ids, "activation": self.activation}

    def run(self, experts=fused_experts, dtype=None):
        """The output, and the gradient of each argument that requires one."""
        tensors = {
            name: tensor.detach().to(dtype or tensor.dtype).requires_grad_(tensor.requires_grad)
            for name, tensor in self.tensors.items()
        }
        y = experts(**self.arguments(tensors))
        leaves = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
        gradients = torch.autograd.grad(y, list(leaves.values()), self.grad_y.to(y.dtype))
        return {"y": y.detach(), **dict(zip(leaves, gradients, strict=True))}

    def forward(self):
        return fused_experts(**self.arguments())

    def decoded(self):
        """The same problem, with plain frozen weights in place of packed ones."""
        tensors = {
            name: tensor.dequantize() if isinstance(tensor, PackedExperts) else tensor
            for name, tensor in self.tensors.items()
        }
        return dataclasses.replace(self, tensors=tensors)

    def check(self, slack=1):
        soil_memory(self.grad_y.device)
        found = self.run()
        expected = self.decoded().run(merged_experts, torch.float32)
        for name in expected:
            assert_close(found[name], expected[name], slack * TOLERANCE[self.grad_y.dtype], name)
        if self.grad_y.is_cuda:
            self._check_the_replay(found)
        return found

    def _check_the_replay(self, expected):
        from moeconf_kernels.fused.replay import PLAIN_RUNS

        for _ in range(PLAIN_RUNS):
            self.run()
        soil_memory(self.grad_y.device)
        assert_equal(self.run(), expected)


def make_problem(
    device,
    tokens=37,
    hidden=48,
    width=24,
    experts=5,
    top_k=2,
    dtype=torch.float32,
    activation=SWIGLU,
    bias=False,
    transposed=False,
):
    """Values of a trained layer's scale. Where top-k allows it, expert 1 gets no token."""
    generator = torch.Generator(device).manual_seed(0)

    def normal(*shape, scale=1.0):
        return torch.empty(shape, device=device, dtype=dtype).normal_(0, scale, generator=generator)

    def weight(rows, depth):
        if transposed:
            return normal(experts, depth, rows, scale=depth**-0.5).mT
        return normal(experts, rows, depth, scale=depth**-0.5)

    columns = 2 * width if getattr(activation, "gated", True) else width
    logits = normal(tokens, experts).float()
    if top_k < experts:
        logits[:, 1] = -torch.inf
    scores, expert_ids = logits.topk(top_k)
    tensors = {
        "x": normal(tokens, hidden),
        "w1": weight(columns, hidden),
        "w2": weight(hidden, width),
        "weights": scores.softmax(dim=-1),
    }
    if bias:
        tensors |= {"b1": normal(experts, columns), "b2": normal(experts, hidden)}
    tensors = {name: tensor.requires_grad_() for name, tensor in tensors.items()}
    return Problem(tensors, expert_ids, activation, normal(tokens, hidden))


def with_adapters(problem, ranks=(16, 16), shared=(), layout="peft", dtype=torch.float32):
    """Each adds about half of what its weight gives. With no `dtype` they have the weights'."""
    w1 = problem.tensors["w1"]
    generator = torch.Generator(w1.device).manual_seed(1)
    for index, rank in enumerate(ranks, 1):
        if rank is None:
            continue
        experts, outputs, inputs = problem.tensors[f"w{index}"].shape
        for part, shape in ("a", (rank, inputs)), ("b", (outputs, rank)):
            name = f"lora{index}_{part}"
            count = 1 if name in shared else experts
            values = torch.randn(count, *shape, device=w1.device, generator=generator)
            factor = (0.6 * values / shape[1] ** 0.5).to(dtype or w1.dtype)
            if layout == "peft" and part == "b":  # the experts lie side by side
                factor = factor.permute(1, 2, 0).contiguous().permute(2, 0, 1)
            elif layout == "gaps":
                wide = factor.new_full((count, shape[1], 2 * shape[0] + 1), torch.nan)
                factor = wide[..., 1::2].mT.copy_(factor)
            problem.tensors[name] = factor.requires_grad_()
    return problem


def with_packed(problem, *formats, parts=1):
    """A format or None for each weight. A transposed weight is packed as it lies in memory."""
    for name, format in zip(("w1", "w2"), formats, strict=True):
        weight = problem.tensors[name]
        if format is not None and weight.is_contiguous():
            problem.tensors[name] = pack_experts(weight, format, parts=parts)
        elif format is not None:
            problem.tensors[name] = pack_experts(weight.mT, format, parts=parts).mT
    return problem


def merged_experts(w1, w2, lora1=None, lora2=None, **rest):
    """The reference on weights to which the adapters have been added."""
    if lora1 is not None:
        w1 = w1 + lora1.scale * lora1.b @ lora1.a
    if lora2 is not None:
        w2 = w2 + lora2.scale * lora2.b @ lora2.a
    return reference_experts(w1=w1, w2=w2, **rest)


def saved_by(run):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        run()
    return saved


def assert_close(found, expected, tolerance, name=""):
    assert found.shape == expected.shape, name
    error = found.float() - expected
    assert error.norm() <= tolerance * expected.norm(), f"{name}: {error.norm() / expected.norm()}"
    if error.numel():
        assert error.abs().max() <= WORST * tolerance * expected.abs().max(), name


def assert_equal(found, expected):
    assert [name for name in expected if not torch.equal(found[name], expected[name])] == []


def soil_memory(device):
    """Leave NaN in the allocator's free blocks, so that an unwritten element shows."""
    sizes = [2**power for power in range(7, 25 if device.type == "cuda" else 17) for _ in range(4)]
    blocks = [torch.full((size,), torch.nan, device=device) for size in sizes]
    for block in blocks:
        block.view(torch.int32).fill_(-1)  # NaN in 16-bit floats too
