"""Seeded jobs in every format: `validate` and `explain` agree, and an open field hides nothing."""

import json
import random

import pytest
import yaml

from moeconf import ConfigError, Environment, explain, validate
from moeconf.checking import check
from moeconf.config.subject import Unknown
from moeconf.sizing.runs import sizing_of_job
from tests.readers.helpers import QWEN3_MOE

GIB = 2**30
MODEL = QWEN3_MOE | {"num_hidden_layers": 8}
SIZES = {
    "tensor_model_parallel_size": [1, 2],
    "pipeline_model_parallel_size": [1, 2],
    "expert_model_parallel_size": [1, 2, 4],
    "expert_tensor_parallel_size": [1],
}
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


def random_job(rng):
    """The settings that all formats spell alike, the length, and the micro-batch."""
    fields = {name: rng.choice(values) for name, values in SIZES.items()}
    fields["sequence_parallel"] = fields["tensor_model_parallel_size"] > 1
    return fields | rng.choice([{}, FULL]), rng.choice([1024, 8192]), rng.choice([1, 2])


def as_flags(fields):
    named = (("--" + name.replace("_", "-"), value) for name, value in fields.items())
    return " ".join(flag if value is True else f"{flag} {value}" for flag, value in named if value)


def batches(length, micro):
    return {"seq_length": length, "micro_batch_size": micro, "global_batch_size": 64}


def flat(fields, length, micro):
    return "job.yaml", yaml.safe_dump(fields | batches(length, micro))


def megatron(fields, length, micro):
    flags = as_flags(fields | batches(length, micro))
    return "job.sh", f"CUDA_DEVICE_MAX_CONNECTIONS=1 torchrun pretrain_gpt.py --bf16 {flags}\n"


def bridge(fields, length, micro):
    train = {"micro_batch_size": micro, "global_batch_size": 64}
    model = fields | {"seq_length": length}
    sections = {"model": model, "train": train, "mixed_precision": "bf16_mixed"}
    return "job.yaml", yaml.safe_dump(sections)


def verl(fields, length, micro):
    actor = "actor_rollout_ref.actor"
    sections = {name: ".override_transformer_config" if name in FULL else "" for name in fields}
    keys = " ".join(f"{actor}.megatron{sections[k]}.{k}={v}" for k, v in fields.items())
    return "job.sh", (
        "python3 -m verl.trainer.main_ppo model_engine=megatron algorithm.adv_estimator=grpo "
        f"{keys} {actor}.ppo_micro_batch_size_per_gpu={micro} data.max_response_length={length} "
        f"actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu={micro} "
        "actor_rollout_ref.rollout.name=vllm\n"
    )


def slime(fields, length, micro):
    return "job.sh", (
        "CUDA_DEVICE_MAX_CONNECTIONS=1 python3 train.py --actor-num-nodes 1 --colocate "
        f"--actor-num-gpus-per-node 8 --hf-checkpoint m {as_flags(fields)} "
        f"--micro-batch-size {micro} --rollout-max-context-len {length} --global-batch-size 64 "
        "--rollout-batch-size 64 --n-samples-per-prompt 1 --num-rollout 1\n"
    )


def swift(fields, length, micro):
    options = " ".join(f"--{name} {value}" for name, value in fields.items())
    return "job.sh", (
        f"NPROC_PER_NODE=8 megatron sft --model m {options} --max_length {length} "
        f"--micro_batch_size {micro} --global_batch_size 64\n"
    )


def nemo_rl(fields, length, micro):
    engine = {name: value for name, value in fields.items() if name not in FULL}
    engine |= {"enabled": True, "activation_checkpointing": FULL.keys() <= fields.keys()}
    policy = {"model_name": "m", "precision": "bfloat16", "megatron_cfg": engine}
    policy |= {"max_total_sequence_length": length, "train_micro_batch_size": micro}
    return "job.yaml", yaml.safe_dump({"policy": policy | {"train_global_batch_size": 64}})


def llamafactory(fields, length, micro):
    own = {"model_name_or_path": "m", "stage": "sft", "finetuning_type": "full", "bf16": True}
    own |= {"cutoff_len": length, "per_device_train_batch_size": micro, "do_train": True}
    return "job.yaml", yaml.safe_dump(own | fields)


FORMATS = [flat, megatron, bridge, verl, slime, swift, nemo_rl, llamafactory]


def written(tmp_path, form, rng):
    name, text = form(*random_job(rng))
    (tmp_path / name).write_text(text)
    (tmp_path / "config.json").write_text(json.dumps(MODEL))
    return tmp_path / name, tmp_path / "config.json"


def device(gib):
    return Environment(8, "h100", memory_gib=gib)


@pytest.mark.parametrize("form", FORMATS)
def test_validate_and_explain_agree(form, tmp_path):
    rng, seen = random.Random(form.__name__), set()
    for size in (0.2, 4, 8, 16, 900):
        path, model = written(tmp_path, form, rng)
        report = validate(path, env=device(size), model=model)
        severities = [found.severity for found in report.diagnostics if found.code == "MEM501"]
        try:
            verdict = explain(path, env=device(size), model=model)["memory"]["verdict"]
        except ConfigError:  # the file leaves too much open, or its engine does not start
            assert not (report.ok and report.complete)
            verdict = check(path, env=device(size), model=model).sizing().verdict
        assert severities == {"over": ["error"], "tight": ["warning"]}.get(verdict, [])
        assert verdict is not None or not report.complete
        seen.add(verdict)
    assert len(seen) > 1


@pytest.mark.parametrize("form", [flat, megatron, verl, swift])
def test_an_open_field_widens_the_range_around_the_true_peak(form, tmp_path):
    rng = random.Random(form.__name__)
    for _ in range(3):
        path, model = written(tmp_path, form, rng)
        checked = check(path, env=device(900), model=model)
        (job, *others), whole = checked.jobs, checked.sizing()
        stated = sorted(job.job.values.keys() - {"megatron_version"})
        weighty = [name for name in stated if name in SIZES | FULL | batches(1, 1)]
        for name in rng.sample(stated, 6) + rng.sample(weighty, 3):
            values = {key: value for key, value in job.job.values.items() if key != name}
            assumed = {key: value for key, value in job.assumed.items() if key != name}
            left_open = job.job._replace(values=values, open=job.job.open | {name})
            opened = [job._replace(job=left_open, assumed=assumed), *others]
            sizing = sizing_of_job(job.name, opened)
            try:
                unbounded = sizing.unbounded
            except Unknown:  # there is no figure at all, and so no verdict
                continue
            # So "over" cannot become "fits", nor "fits" become "over": the two are 13% apart.
            assert unbounded or sizing.peak("high") >= 0.97 * whole.peak("low"), name
            if sizing.verdict is not None:
                assert sizing.peak("certain") <= 1.01 * whole.peak("high"), name


@pytest.mark.parametrize("flag", ["micro-batch-size", "seq-length", "expert-model-parallel-size"])
def test_a_variable_in_place_of_the_value_never_gives_a_complete_ok(flag, tmp_path):
    name, text = megatron({"expert_model_parallel_size": 2}, 8192, 2)
    path, env = tmp_path / name, device(6)
    path.write_text(text)
    assert [found.code for found in validate(path, env=env, model=MODEL).errors] == ["MEM501"]
    head, _, tail = text.partition(f"--{flag} ")
    path.write_text(f"{head}--{flag} $(lookup) {tail.partition(' ')[2]}")
    report = validate(path, env=env, model=MODEL)
    assert not (report.ok and report.complete)


def test_what_a_recipe_leaves_open_does_not_blur_a_clear_case(tmp_path):
    name, text = bridge(dict.fromkeys(SIZES, 1) | {"context_parallel_size": 1}, 1024, 1)
    (tmp_path / name).write_text(text)
    reports = [validate(tmp_path / name, env=device(size), model=MODEL) for size in (0.5, 3, 8)]
    found = [[(each.code, each.severity) for each in report.diagnostics] for report in reports]
    # At 3 GiB only adapters would fit, which the recipe may have.
    assert found == [[("MEM501", "error")], [("MEM501", "warning")], []]
    assert all(report.complete for report in reports)
