"""What a layer's description keeps, against what autograd saves in Megatron's own layer."""

from unittest import mock

import pytest
import torch

from moeconf import load
from moeconf.config.catalog import completed
from moeconf.config.subject import Subject
from moeconf.model.blocks.sheet import Load
from moeconf.model.parameters import Model
from tests.launch.megatron_job import build_chunks, megatron_config, rank_of_job

pytestmark = pytest.mark.usefixtures("megatron")

TOKENS = 64
DENSE = {
    "num_layers": 1,
    "hidden_size": 256,
    "ffn_hidden_size": 512,
    "num_attention_heads": 4,
    "vocab_size": 16,
    "add_bias_linear": False,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "transformer_impl": "local",
}
GATED = {"gated_linear_unit": True, "activation_func": "silu"}
MOE = {"num_moe_experts": 4, "moe_ffn_hidden_size": 192, "moe_token_dispatcher_type": "allgather"}
SHARED = {"moe_shared_expert_intermediate_size": 384}


def recompute(*modules):
    return {"recompute_granularity": "selective", "recompute_modules": list(modules)}


def saved_bytes(layer):
    storages, weights = {}, {p.untyped_storage().data_ptr() for p in layer.parameters()}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    hidden = torch.randn(TOKENS, 1, DENSE["hidden_size"], requires_grad=True)
    mask = torch.ones(1, 1, TOKENS, TOKENS, dtype=torch.bool).triu(1)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        layer(hidden, attention_mask=mask)
    return sum(t.untyped_storage().nbytes() for at, t in storages.items() if at not in weights)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        GATED,
        GATED | {"bias_activation_fusion": True},
        GATED | {"num_query_groups": 2},
        GATED | recompute("mlp"),
        GATED | recompute("core_attn"),
        MOE,
        MOE | GATED,
        MOE | GATED | {"bias_activation_fusion": True, "moe_router_topk": 3},
        MOE | GATED | SHARED,
        MOE | GATED | SHARED | recompute("shared_experts"),
        MOE | GATED | SHARED | recompute("moe"),
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_a_layer_keeps_what_its_description_says(settings):
    values = DENSE | settings
    config = megatron_config(values)
    with (
        rank_of_job(config, 1) as state,
        torch.compiler.set_stance("force_eager"),
        mock.patch("megatron.core.tensor_parallel.get_cuda_rng_tracker"),
        mock.patch("megatron.core.tensor_parallel.random._get_all_rng_states"),
    ):
        (chunk,) = build_chunks(config, values, state)
        theirs = saved_bytes(chunk.decoder.layers[0])
    c = Subject(
        completed(
            load(
                values | {"position_embedding_type": "none", "ignored_rules": ["REC006"]}
            ).to_dict()
        )
    )
    model = Model(c, Load(TOKENS, TOKENS, "unfused"))
    assert sum(model.sheet(model.kinds[0]).kept.values()) == pytest.approx(theirs, rel=0.02)
