"""Small random models and experts modules, and their comparison with `eager`."""

import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.activations import ACT2FN
from transformers.integrations.moe import use_experts_implementation

from tests.fused.problems import assert_close, soil_memory

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE, TOKENS, VOCABULARY = 4, 2, 32, 24, 24, 64
FLOAT32_TOLERANCE = 5e-5

_GROUPS = {"n_routed_experts": EXPERTS, "n_group": 2, "topk_group": 2, "first_k_dense_replace": 0}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
FAMILIES = {
    "mixtral": {"num_local_experts": EXPERTS},
    "qwen2_moe": {"num_experts": EXPERTS, "shared_expert_intermediate_size": 16},
    "qwen3_moe": {"num_experts": EXPERTS},
    "qwen3_5_moe_text": {
        "num_experts": EXPERTS,
        "shared_expert_intermediate_size": 16,
        "head_dim": 32,
        "full_attention_interval": 1,
    },
    "deepseek_v3": _GROUPS | _LATENT | {"v_head_dim": 16},
    "olmoe": {"num_experts": EXPERTS},
    "glm4_moe": _GROUPS,
    "gpt_oss": {"num_local_experts": EXPERTS, "head_dim": 16},
}


def make_model(
    family, device, layers=2, hidden=HIDDEN, intermediate=INTERMEDIATE, implementation="moeconf"
):
    config = AutoConfig.for_model(
        family,
        vocab_size=VOCABULARY,
        hidden_size=hidden,
        intermediate_size=intermediate,
        moe_intermediate_size=intermediate,
        num_hidden_layers=layers,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_experts_per_tok=TOP_K,
        initializer_range=hidden**-0.5,
        use_cache=False,
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"]),
        **FAMILIES[family],
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        config, experts_implementation=implementation, attn_implementation="eager"
    )
    for name, parameter in model.named_parameters():
        if name.endswith("experts.gate_up_proj"):  # wide enough to meet gpt-oss's clamp at 7
            nn.init.normal_(parameter, std=3 * hidden**-0.5)
        elif name.endswith("experts.down_proj"):
            nn.init.normal_(parameter, std=0.2 * intermediate**-0.5)
        elif name.endswith("proj_bias"):
            nn.init.normal_(parameter, std=0.5)
    return model.to(device)


def make_tokens(device, batch=2, length=TOKENS // 2):
    generator = torch.Generator().manual_seed(1)
    return torch.randint(VOCABULARY, (batch, length), generator=generator).to(device)


def run_model(model, implementation, tokens):
    """The logits, and the gradient of each parameter that trains."""
    model.set_experts_implementation(implementation)
    model.zero_grad()
    output = model(tokens, labels=tokens)
    output.loss.backward()
    trained = {name: each.grad for name, each in model.named_parameters() if each.requires_grad}
    return {"logits": output.logits.detach(), **trained}


def make_experts(device, act="silu", intermediate=INTERMEDIATE, **layout):
    """An experts module in any layout. Its own forward is dense, and shares no code with ours."""

    @use_experts_implementation(**layout)
    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = EXPERTS, ACT2FN[act]
            gated = layout.get("has_gate", True)
            self.first = "gate_up_proj" if gated else "up_proj"
            shapes = {
                self.first: ((1 + gated) * intermediate, HIDDEN),
                "down_proj": (HIDDEN, intermediate),
            }
            for name, shape in shapes.items():
                stored = shape[::-1] if layout.get("is_transposed") else shape
                setattr(self, name, nn.Parameter(torch.randn(EXPERTS, *stored)))
                if layout.get("has_bias"):
                    setattr(self, f"{name}_bias", nn.Parameter(torch.randn(EXPERTS, shape[0])))

        def project(self, rows, name):
            weight = getattr(self, name)
            rows = rows @ (weight if self.is_transposed else weight.mT)
            return rows + getattr(self, f"{name}_bias")[:, None] if self.has_bias else rows

        def forward(self, x, ids, weights):
            hidden = self.project(x, self.first)
            if not self.has_gate:
                hidden = self.act_fn(hidden)
            elif self.is_concatenated:
                hidden = self.act_fn(hidden[..., :intermediate]) * hidden[..., intermediate:]
            else:
                hidden = self.act_fn(hidden[..., 0::2]) * hidden[..., 1::2]
            chosen = ids == torch.arange(EXPERTS, device=x.device)[:, None, None]
            shares = (chosen * weights).sum(dim=-1, keepdim=True)
            return (self.project(hidden, "down_proj") * shares).sum(dim=0).to(x.dtype)

    torch.manual_seed(0)
    return Experts(SimpleNamespace()).to(device)


def real_experts(experts_class, device):
    """One of transformers' experts classes, whose first GEMM often passes its clamps."""
    sizes = {"num_local_experts": EXPERTS, "hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE}
    config = SimpleNamespace(**sizes, hidden_act="silu", swiglu_alpha=1.702, swiglu_limit=7.0)
    experts = experts_class(config)
    torch.manual_seed(0)
    for parameter in experts.parameters():
        nn.init.normal_(parameter)
    return experts.to(device)


def make_inputs(device, dtype=torch.float32, sentinels=False, tokens=TOKENS):
    generator = torch.Generator().manual_seed(2)
    x = torch.randn(tokens, HIDDEN, generator=generator)
    weights, ids = torch.rand(tokens, EXPERTS, generator=generator).topk(TOP_K)
    if sentinels:  # their weights stay above 0
        ids[::3, 0] = ids[::4, 1] = EXPERTS
    return x.to(device, dtype), ids.to(device), weights.to(device)


def run_experts(experts, implementation, x, ids, weights):
    """The output, and the gradients of the tokens, the routing weights and the parameters."""
    experts.config._experts_implementation = implementation
    leaves = {"x": x.detach().requires_grad_(), "weights": weights.detach().requires_grad_()}
    leaves |= experts.named_parameters()
    soil_memory(x.device)
    y = experts(leaves["x"], ids, leaves["weights"])
    grad_y = torch.randn(y.shape, generator=torch.Generator().manual_seed(3)).to(y)
    gradients = torch.autograd.grad(y, list(leaves.values()), grad_y)
    return {"y": y.detach(), **dict(zip(leaves, gradients, strict=True))}


def assert_same(found, expected, tolerance=FLOAT32_TOLERANCE):
    assert found.keys() == expected.keys()
    for name in expected:
        assert found[name].dtype == expected[name].dtype, name
        assert_close(found[name], expected[name].float(), tolerance, name)


def assert_like_eager(experts, inputs, tolerance=FLOAT32_TOLERANCE):
    found = run_experts(experts, "moeconf", *inputs)
    assert_same(found, run_experts(experts, "eager", *inputs), tolerance)
    return found


@contextmanager
def one_warning(reason):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    (message,) = [str(each.message) for each in caught if "moeconf" in str(each.message)]
    assert reason in message
