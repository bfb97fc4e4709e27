"""What `plan` prints to paste, and what `--write` and `--diff` do with it."""

import json
import shlex
import sys
from pathlib import Path

import pytest
import yaml

from moeconf import Environment, explain, validate
from moeconf.cli import main
from scripts import real_hydra
from scripts.trainer_tables.verl import started_with
from tests.fixes.formats import FORMATS
from tests.prerequisites import missing
from tests.readers.helpers import QWEN3_MOE, write
from tests.trainers.test_nemo_rl import BASE as NEMO_RL

JOB = {"seq_length": 2048, "micro_batch_size": 1, "global_batch_size": 64, "bf16": True}
DENSE = {"num_layers": 8, "hidden_size": 1024, "num_attention_heads": 16, "vocab_size": 32000}
VERL = """\
#!/bin/bash
A=actor_rollout_ref
python3 -m verl.trainer.main_ppo model_engine=megatron algorithm.adv_estimator=grpo \\
  trainer.nnodes=2 trainer.n_gpus_per_node=8 data.train_batch_size=512 \\
  data.max_prompt_length=2048 data.max_response_length=6144 $A.actor.use_kl_loss=True \\
  $A.actor.ppo_mini_batch_size=16 $A.rollout.n=8 $A.rollout.name=vllm \\
  $A.actor.use_dynamic_bsz=True $A.actor.ppo_max_token_len_per_gpu=16384 \\
  $A.actor.megatron.pipeline_model_parallel_size=4 "$@"
"""


@pytest.fixture
def run(capsys):
    def run(*words):
        status = main(["plan", "--top=1", "--device=h100", *map(str, words)])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def model(tmp_path):
    return write(tmp_path, QWEN3_MOE, "model/config.json")


@pytest.fixture
def flat(tmp_path):
    return write(tmp_path, f"# mine\n{yaml.safe_dump(DENSE | JOB)}", "job.yaml")


def job_in(name, folder, env):
    """The format's small job, with a length, a batch, and a layout that is not the best."""
    form = FORMATS[name]
    if name == "NeMo-RL":  # it needs all of its keys
        return write(folder, NEMO_RL, form.name)
    wanted = JOB | {"tensor_model_parallel_size": 2}
    if form.model is None:
        wanted["vocab_size"] = 32000
    if name == "slime":
        wanted["global_batch_size"] = 32
    changes = form.check(form.text(), env).jobs[0].changes(wanted)
    return write(folder, form.text(changes), form.name)


@pytest.mark.parametrize("name", FORMATS)
def test_the_written_file_validates_and_has_the_planned_peak(run, tmp_path, model, name):
    memory = 10 if name in ("flat YAML", "NeMo-RL", "LlamaFactory", "array") else 80
    env = Environment(4, "h100", memory_gib=memory)
    path = job_in(name, tmp_path, env)
    if name == "slime":  # it compares the flags with the model
        model = None
    options = ["--gpus=4", f"--device-memory={memory}", *(["--model", model] if model else [])]
    before = validate(path, env=env, model=model).values
    status, out, err = run(path, *options, "--write", "--format=json")
    assert status == 0, err + out
    found = json.loads(out)
    assert found["written"]
    after = validate(path, env=env, model=model)
    assert after.errors == []
    assert explain(path, env=env, model=model)["memory"]["peak"] == found["layouts"][0]["peak"]
    for field in ("seq_length", "global_batch_size", "params_dtype"):
        assert after.values.get(field) == before.get(field)
    assert run(path, *options)[:2] == (0, "")


def test_diff_shows_what_write_does(run, flat):
    before = flat.read_text()
    status, diff, _ = run(flat, "--gpus=8", "--diff")
    assert (status, flat.read_text()) == (0, before)
    _, pasted, _ = run(flat, "--gpus=8")
    assert run(flat, "--gpus=8", "--write")[:2] == (0, pasted)
    added = [line[1:] for line in diff.splitlines()[2:] if line.startswith("+")]
    assert sorted(added) == sorted(pasted.splitlines())
    assert yaml.safe_load(flat.read_text()) == yaml.safe_load(before) | yaml.safe_load(pasted)
    assert flat.read_text().startswith("# mine\n")
    assert run(flat, "--gpus=8", "--diff")[:2] == (0, "")


def test_a_file_that_cannot_take_the_layout_stays_whole(run, flat, model):
    def refusal(path, *options):
        before = path.read_bytes()
        status, _, err = run(path, "--gpus=8", "--write", *options)
        assert (status, path.read_bytes()) == (1, before)
        return err.splitlines()[-1]

    assert "no place" in refusal(model, "--set=seq_length=512", "--set=global_batch_size=8")
    assert "--keep" in refusal(flat, "--set=tensor_model_parallel_size=8")
    assert "No larger job" in refusal(flat, "--device-memory=1")
    flat.chmod(0o444)
    assert "read-only" in refusal(flat)


def test_write_warns_of_what_the_plan_rests_on(run, tmp_path):
    def warnings(*options, length="2048", load=""):
        flags = "--num-layers 8 --hidden-size 1024 --num-attention-heads 16 --vocab-size 32000"
        flags += f" --seq-length {length} --max-position-embeddings 4096 --global-batch-size 64"
        flags += f" --micro-batch-size 1 --tensor-model-parallel-size 8 {load}"
        path = write(tmp_path, f"torchrun --nproc_per_node 8 pretrain_gpt.py {flags}\n", "a.sh")
        status, _, err = run(path, "--write", *options)
        assert (status, "--tensor-model-parallel-size 8" in path.read_text()) == (0, False)
        return [line for line in err.splitlines() if line.startswith("warning: ")]

    named = "--megatron=0.20"
    assert warnings(named) == []
    for found, words in [
        (warnings(), "Megatron being 0.20"),
        (warnings(named, length="${LENGTH:-2048}"), "assumed of LENGTH"),
        (warnings(named, load="--load /runs/a"), "checkpoint (--load)"),
        (warnings(named, "--gpus=16"), "still starts 8"),
        (warnings(named, "--set=seq_length=4096"), "--set gives to seq_length"),
    ]:
        assert [words in warning for warning in found] == [True], words


def test_a_file_that_leaves_too_much_open_is_refused_at_once(run, tmp_path, model):
    path = write(tmp_path, FORMATS["NeMo-RL"].text(), "nemo.yaml")
    status, _, err = run(path, "--gpus=4", "--model", model)
    assert (status, "error FIL010" in err) == (1, True)


def test_nemo_rl_keeps_its_router_and_its_fusions(run, tmp_path, model):
    config = yaml.safe_load(NEMO_RL)
    stated = {"moe_router_dtype": "fp64", "bias_activation_fusion": False}
    stated |= {"gradient_accumulation_fusion": False, "apply_rope_fusion": False}
    config["policy"]["megatron_cfg"] |= stated
    path = write(tmp_path, yaml.safe_dump(config), "nemo.yaml")
    assert run(path, "--gpus=8", "--model", model, "--write")[0] == 0
    after = yaml.safe_load(path.read_text())
    assert after != config
    assert after["policy"]["megatron_cfg"].items() >= stated.items()


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("ms-swift YAML", ""),
        ("NeMo-RL", ""),
        ("LlamaFactory", ""),
        ("LlamaFactory", """extra_config: '{"model.moe_permute_fusion": true}'\n"""),
    ],
)
def test_what_is_printed_for_yaml_is_yaml_that_gives_the_plan(run, tmp_path, model, name, more):
    def merged(old, new):
        if isinstance(old, dict) and isinstance(new, dict):
            return old | {key: merged(old.get(key), value) for key, value in new.items()}
        return new

    env = Environment(4, "h100")
    path = job_in(name, tmp_path, env)
    path.write_text(path.read_text() + more)
    options = [path, "--gpus=4", "--model", model]
    (best,), out = json.loads(run(*options, "--format=json")[1])["layouts"], run(*options)[1]
    assert "#" not in out
    path.write_text(yaml.safe_dump(merged(yaml.safe_load(path.read_text()), yaml.safe_load(out))))
    assert explain(path, env=env, model=model)["memory"]["peak"] == best["peak"]
    assert not more or "model.moe_permute_fusion" in path.read_text()


def test_verl_takes_the_written_settings_and_megatron_runs_their_schedule(run, tmp_path, megatron):
    wheel = Path(sys.prefix, "verl")
    if not (wheel.is_dir() and real_hydra.is_installed()):
        missing("verl's wheel is not installed: run `make .venv/with-hydra .venv/with-verl`")
    model = write(tmp_path, QWEN3_MOE | {"num_hidden_layers": 46}, "model/config.json")
    path = write(tmp_path, VERL, "grpo.sh")
    status, out, _ = run(path, "--model", model, "--keep=pipeline_model_parallel_size", "--write")
    assert (status, "--set" in out) == (0, False)
    command = path.read_text().replace("\\\n", " ").replace("$A", "actor_rollout_ref")
    overrides = [word for word in shlex.split(command.partition("main_ppo")[2]) if word != "$@"]
    layouts = megatron.transformer.pipeline_parallel_layer_layout.PipelineParallelLayerLayout
    schedules = megatron.pipeline_parallel.schedules
    (engines,) = started_with(wheel, [overrides])
    assert len(engines) == 2
    for engine in engines:
        text = engine["override_transformer_config"]["pipeline_model_parallel_layout"]
        ranks = engine["pipeline_model_parallel_size"]
        stages = engine["virtual_pipeline_model_parallel_size"]
        assert layouts(text, ranks).virtual_pipeline_model_parallel_size == stages > 1
        schedule = schedules.get_forward_backward_func(ranks, stages)
        assert schedule is schedules.forward_backward_pipelining_with_interleaving
