"""The NeMo-RL reader against its generated table, and against NeMo-RL's recorded answers."""

import random

import pytest

from moeconf.readers.values import FIELDS
from moeconf.trainers.bridge.tables import KEYS as BRIDGE_KEYS
from moeconf.trainers.common.tables import load_table
from moeconf.trainers.common.view import Setting
from moeconf.trainers.nemo_rl import names, tables
from moeconf.trainers.nemo_rl.jobs import RESOLVERS
from moeconf.trainers.nemo_rl.view import ALGORITHMS, NemoView
from scripts.compare_nemo_rl import differences, recorded_answers, write_case
from scripts.nemo_rl_cases import random_case

ANSWERS = recorded_answers()
TABLE = load_table("moeconf.trainers.nemo_rl").sections


@pytest.mark.parametrize("seed", range(len(ANSWERS)))
def test_seeded_files_are_read_as_nemo_rl_reads_them(tmp_path, seed):
    script = write_case(random_case(random.Random(seed)), tmp_path)
    assert list(differences(script, ANSWERS[seed])) == []


def test_the_recording_has_jobs_and_both_kinds_of_refusal():
    stages = [answer.get("stage", "job") for answer in ANSWERS]
    assert min(map(stages.count, ("job", "load", "set-up"))) >= 10


def test_each_mapped_key_is_nemo_rls():
    for key in [*names.KEY_OF_FIELD.values(), *names.SWITCH_OF_FIELD.values()]:
        section, _, name = key.rpartition(".")
        if section == "megatron_cfg":
            assert name in tables.MEGATRON_KEYS
        elif section == "megatron_cfg.optimizer":  # handed whole to Bridge's class
            assert f"optimizer.{name}" in BRIDGE_KEYS
        else:
            assert tables.rows_of(f"policy.{key}"), key


def test_each_field_among_nemo_rls_keys_is_mapped():
    assert tables.MEGATRON_KEYS & FIELDS.keys() <= {*names.COPIED, *names.GATED, "optimizer"}


def test_each_key_of_the_view_is_nemo_rls():
    views = [
        NemoView({"role": "policy", "algorithm": algorithm, "batching": "sequence_packing"})
        for algorithm in ALGORITHMS
    ]
    settings = [name for name, value in vars(NemoView).items() if isinstance(value, Setting)]
    assert settings
    undeclared = [n for n in settings if not any(tables.rows_of(view.key(n)) for view in views)]
    # NeMo-RL looks these up without declaring them.
    assert undeclared == ["uses_gym", "fuse_loss", "offloads_for_logprob", "offloads_for_refit"]


def test_the_resolvers_are_nemo_rls():
    assert sorted(RESOLVERS) == TABLE["programs"]["examples/run_grpo.py"]["resolvers"]


def test_the_set_up_saw_the_values_of_the_base_config():
    written = TABLE["examples/configs/grpo_math_1B.yaml"]
    for key, value in tables.BASE_VALUES.items():
        expected = written[f"policy.megatron_cfg.{key}"]
        assert value == (written["policy.precision"] if key == "pipeline_dtype" else expected)


@pytest.mark.parametrize(
    "key",
    [
        "cluster.gpus_per_node",
        "grpo.num_generations_per_prompt",
        "loss_fn.reference_policy_kl_penalty",
        "policy.generation.colocated.resources.num_nodes",
        "policy.generation.vllm_cfg.gpu_memory_utilization",
        "policy.generation.mcore_generation_config.buffer_size_gb",
        "teacher.megatron_cfg.optimizer.optimizer_cpu_offload",
    ],
)
def test_the_table_has_the_keys_beyond_training(key):
    assert tables.rows_of(key)
    assert not tables.rows_of(f"{key}_misspelt")
