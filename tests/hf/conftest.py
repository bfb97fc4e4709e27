import pytest

from moeconf_kernels.hf import fallback, forward, register_transformers
from moeconf_kernels.peft_lora import wrapper


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    register_transformers()
    monkeypatch.setattr(fallback, "_reported", set())
    monkeypatch.setattr(wrapper, "_reported", set())


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each call of the kernels: equal results mean nothing after a fallback."""
    seen, fused_experts = [], forward.fused_experts

    def record(x, w1, w2, *routing, **keywords):
        seen.append({"w1": w1, "w2": w2, **keywords})
        return fused_experts(x, w1, w2, *routing, **keywords)

    monkeypatch.setattr(forward, "fused_experts", record)
    return seen
