"""Megatron's state dict of a layer that PEFT has wrapped."""

import pytest
import torch

from moeconf import load
from moeconf_kernels import build_moe_layer


@pytest.mark.parametrize("target", ["experts.w1", "router.weight"])
def test_it_is_refused_until_the_adapters_are_merged(target):
    peft = pytest.importorskip("peft")
    layer = build_moe_layer(load("configs/tiny.yaml"), device="cpu")
    before = {key: value.clone() for key, value in layer.megatron_state_dict().items()}
    lora = peft.LoraConfig(
        r=2, target_modules=[], target_parameters=[target], init_lora_weights=False
    )
    adapted = peft.get_peft_model(layer, lora)
    with pytest.raises(ValueError, match="merge_and_unload"):
        adapted.megatron_state_dict()
    with pytest.raises(ValueError, match="merge_and_unload"):
        adapted.load_megatron_state_dict(before)
    merged = adapted.merge_and_unload().megatron_state_dict()
    assert merged.keys() == before.keys()
    assert not all(torch.equal(merged[key], before[key]) for key in before)
