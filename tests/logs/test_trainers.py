"""The job in what a trainer prints is the job of its own file."""

import copy
import pprint

import pytest
import yaml

from moeconf.trainers.verl.table import default_config
from tests.logs.helpers import GRID, checked, prefixed, steps, traceback
from tests.readers.helpers import FILES, QWEN3_MOE, codes

EP = "expert_model_parallel_size"
RAY = "\x1b[36m(TaskRunner pid=4121)\x1b[0m "


def verl(ep=4):
    config = copy.deepcopy(default_config("ppo"))
    config["actor_rollout_ref"]["actor"]["megatron"][EP] = ep
    config["actor_rollout_ref"]["actor"]["ppo_micro_batch_size_per_gpu"] = 1
    return config


def nemo_rl(ep=4):
    policy = {"precision": "bfloat16", "megatron_cfg": {"enabled": True, EP: ep}}
    return {"cluster": {"gpus_per_node": 8, "num_nodes": 1}, "policy": policy}


def printed(config, prefix=""):
    return prefixed(prefix, pprint.pformat(config).splitlines())


def as_its_file(folder, config):
    return checked(folder, yaml.safe_dump(config).splitlines(), "job.yaml", model=QWEN3_MOE).report


def with_noise(lines):
    return [each for line in lines for each in (line, "(Worker pid=9)  loading {'a': [")]


@pytest.mark.parametrize(("make", "heading"), [(verl, []), (nemo_rl, ["Final config:"])])
def test_a_pretty_printed_config(make, heading, tmp_path):
    lines = with_noise(prefixed(RAY, heading) + printed(make(5), RAY))
    report = checked(tmp_path, lines, model=QWEN3_MOE).report
    expected = as_its_file(tmp_path, make(5))
    assert (report.values, codes(report.errors)) == (expected.values, codes(expected.errors))
    found = next(found for found in report.errors if found.code == "MOE503")
    assert f"'{EP}': 5" in lines[found.location.line - 1]


def test_a_config_that_is_printed_as_an_object(tmp_path):
    fields = ", ".join(f"{key}={value!r}" for key, value in nemo_rl().items())
    lines = ["Final config:", f"MasterConfig({fields}, loss_fn=Loss(ratio=0.2, kind=<K.a: 'a'>))"]
    report = checked(tmp_path, lines, model=QWEN3_MOE).report
    assert report.values == as_its_file(tmp_path, nemo_rl()).values


def test_nothing_in_a_config_is_run(tmp_path):
    mark = tmp_path / "ran"
    text = repr(nemo_rl())[:-1] + f", 'x': open({str(mark)!r}, 'w')}}"
    assert checked(tmp_path, ["Final config:", text]).report.values[EP] == 4
    assert not mark.exists()


@pytest.mark.parametrize("damage", ["{}NCCL version 2.27", "NCCL version 2.27{}"])
def test_a_damaged_config_is_not_guessed_at(damage, tmp_path):
    lines = [damage.format(line) if f"'{EP}': 4" in line else line for line in printed(verl())]
    assert codes(checked(tmp_path, lines).report.errors) == ["LOG005"]


def test_each_different_config_is_a_job(tmp_path):
    lines = printed(verl(5)) + printed(verl(4)) + printed(verl(4))
    result = checked(tmp_path, lines, model=QWEN3_MOE)
    assert len({job.name.partition(",")[0] for job in result.jobs}) == 2
    assert {f.job.partition(",")[0] for f in result.report.errors if f.code == "MOE503"} == {
        "config at line 1"
    }


@pytest.mark.parametrize("engine", [["model_engine=megatron"], []])
def test_hydras_overrides(engine, tmp_path):
    words = [*engine, "trainer.nnodes=1", f"actor_rollout_ref.actor.megatron.{EP}=16"]
    excerpt = printed({"actor_rollout_ref": {"actor": {"megatron": {EP: 16}}}}, RAY)
    line = f"Error executing job with overrides: {words}"
    report = checked(tmp_path, [*excerpt, line, *traceback(GRID)]).report
    failure, cause = report.errors[:2]
    assert (failure.hint, report.complete) == ("PAR502 explains it.", False)
    assert cause.fix
    assert cause.location.line == len(excerpt) + 1


def test_ms_swifts_arguments(tmp_path):
    arguments = (
        f"model='/models/m', {EP}=5, torch_dtype=torch.bfloat16, bf16=True, fp16=False, "
        "recompute_granularity=None, recompute_modules=['core_attn'], max_length=2048, "
        "attention_backend=<AttnBackend.flash: 1>, exp_avg_dtype=torch.float32, lr=1e-05, "
        "model_info=ModelInfo(config=<Config object at 0x7f>), megatron_extra_kwargs={}, seed=42"
    )
    lines = [
        "[INFO:swift] rank: 0, local_rank: 0, world_size: 40, local_world_size: 8",
        f"[INFO:swift] args: MegatronSftArguments({arguments})",
    ]
    result = checked(tmp_path, lines, model=QWEN3_MOE)
    (found,) = result.report.errors[:1]
    assert "MOE503" in codes(result.report.errors)
    assert found.origin != "schema"
    values = result.report.values
    assert (result.env.gpus, values["recompute_granularity"]) == (40, None)
    assert (values["attention_backend"], values["params_dtype"]) == ("flash", "bfloat16")


def test_bridges_yaml(tmp_path):
    config = yaml.safe_load((FILES / "bridge/dump.yaml").read_text())
    dump = yaml.safe_dump(config).splitlines()
    lines = ["Final configuration:", *with_noise(prefixed(" 0: ", dump)), " 0: ", *steps(1)]
    result = checked(tmp_path, lines, gpus=16)
    expected = checked(tmp_path, dump, "run_config.yaml", gpus=16).report
    assert (result.report.values, result.report.missing) == (expected.values, expected.missing)
    at = result.jobs[0].places[EP].location
    assert lines[at.line - 1][at.column - 1 :].startswith(EP)

    cut = checked(tmp_path, dump[: dump.index(f"  {EP}: 4")], gpus=16).report
    assert (cut.errors, cut.complete, EP in cut.values) == ([], False, False)
