"""Packed sequences against the layers that cannot take them, and what a layer spec turns off."""

import pytest

from moeconf import Environment, validate
from moeconf.rules.launch.examples import DSA, GDN, MLA
from tests.readers.helpers import QWEN3_MOE

VERL = """python3 -m verl.trainer.main_ppo model_engine=megatron algorithm.adv_estimator=grpo \\
    actor_rollout_ref.actor.use_dynamic_bsz=True actor_rollout_ref.rollout.name=vllm"""
SLIME = """python3 train.py --actor-num-nodes 1 --actor-num-gpus-per-node 8 --hf-checkpoint m \\
    --rollout-batch-size 8 --num-layers 4 --hidden-size 1024 --num-attention-heads 16 --swiglu"""
SWIFT = "NPROC_PER_NODE=8 megatron sft --model m --global_batch_size 8"
LINEAR = GDN | {"experimental_attention_variant": "gated_delta_net"}
LOCAL = {"transformer_impl": "local"}
MAMBA = {"hybrid_layer_pattern": "M*" * 6, "is_hybrid_model": True, "use_mamba_mem_eff_path": False}


@pytest.fixture
def found(tmp_path):
    def found(command, fields, megatron=None, prefix="PAK", model=QWEN3_MOE):
        (tmp_path / "job.sh").write_text(command + "\n")
        env = Environment(versions=megatron and {"megatron-core": megatron})
        report = validate(tmp_path / "job.sh", env=env, overrides=fields, model=model)
        return [each for each in report.errors if each.code.startswith(prefix)]

    return found


@pytest.mark.parametrize(
    ("fields", "megatron", "codes"),
    [
        (LINEAR, "0.17", ["PAK501"]),
        (LINEAR, "0.18", []),
        (LINEAR | {"deterministic_mode": True}, "0.18", ["PAK502"]),
        (MLA | DSA, "0.18", ["PAK503"]),
        (MLA | DSA, "0.19", []),
        (LOCAL, "0.18", ["PAK504"]),
        (MAMBA, "0.18", ["PAK505"]),
    ],
)
def test_layers_that_take_no_packed_sequences(found, fields, megatron, codes):
    assert [each.code for each in found(VERL, fields, megatron)] == codes
    unpacked = f"{VERL} actor_rollout_ref.model.use_remove_padding=False"
    assert found(unpacked, fields, megatron) == []


def test_the_finding_names_the_trainers_switch(found):
    (error,) = found(VERL, LINEAR, "0.17")
    assert error.fix == {"actor_rollout_ref.model.use_remove_padding": False}


def test_a_trainer_with_its_own_linear_attention_may_pack(found):
    assert found(SWIFT, LINEAR, "0.17") == []
    assert found(f"{SLIME} --spec slime_plugins.models.qwen3_5 f", LINEAR, model=None) == []
    assert len(found(f"{SLIME} --spec slime_plugins.models.glm4 f", LINEAR, model=None)) == 1


@pytest.mark.parametrize(
    ("spec", "codes"),
    [
        ("slime_plugins.models.qwen3_5", ["ATT511"]),
        ("slime_plugins.models.minimax_m2", []),
        ("my.own.layers", []),
    ],
)
def test_a_spec_turns_off_only_the_rules_about_what_it_replaces(found, spec, codes):
    gated = "--attention-output-gate --group-query-attention --num-query-groups 2"
    command = f"{SLIME} {gated} --tensor-model-parallel-size 4 --spec {spec} get_spec"
    assert [each.code for each in found(command, {}, prefix="ATT", model=None)] == codes
