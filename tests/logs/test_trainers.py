"""The job in what a trainer prints is the job of its own file."""

import copy
import json
import pprint

import pytest
import yaml

from moeconf.trainers.slime.table import declared
from moeconf.trainers.verl.table import default_config
from tests.logs.helpers import GRID, checked, prefixed, steps, table, traceback
from tests.readers.helpers import FILES, QWEN3_MOE, codes, write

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


def summary(**model):
    """As `ConfigContainer.log_non_default_values` prints it."""
    values = {
        "num_layers": 12,
        "hidden_size": 1024,
        "num_attention_heads": 16,
        EP: 4,
        "num_moe_experts": 24,
        "moe_ffn_hidden_size": 256,
        "add_bias_linear": False,
        "bf16": True,
        "params_dtype": "torch.bfloat16",
        "moe_layer_freq": [1] * 12,
        "attention_backend": "<AttnBackend.flash: 1>",
        "moe_router_dtype": "'fp32'",
    }
    rows = [f"  {key}: {value}  (Mcore default: None)" for key, value in (values | model).items()]
    return [
        *("=" * 70, "Configuration Summary (Non-Default Values vs Megatron Core)", "=" * 70, ""),
        "[optimizer] Non-default values (vs Mcore OptimizerConfig):",
        *("  use_distributed_optimizer: True  (Mcore default: False)", ""),
        *("[model] Non-default values (vs Mcore TransformerConfig):", *rows, ""),
        *("-" * 70, "Other Configuration Values:", "-" * 70, ""),
        *("[train]:", "  global_batch_size: 32", "  micro_batch_size: 2", ""),
        *("[dataset]:", "  blend: (['a  (b'], None)", "  seq_length: 4096", "", "=" * 70),
    ]


def test_bridges_summary(tmp_path):
    lines = with_noise(prefixed(" 0: ", summary(**{EP: 12})))
    report = checked(tmp_path, [*lines, *traceback(GRID)], gpus=8).report
    assert report.errors[0].hint == "PAR502 explains it."
    assert f"{EP}: 12" in lines[report.errors[1].location.line - 1]


def test_what_a_summary_leaves_out_is_a_default_or_unknown(tmp_path):
    report = checked(tmp_path, summary(), gpus=8).report
    expected = {
        "tensor_model_parallel_size": 1,
        "grad_reduce_in_bf16": True,
        "seq_length": 4096,
        "use_distributed_optimizer": True,
        "attention_backend": "flash",
        "micro_batch_size": 2,
    }
    assert {name: report.values[name] for name in expected} == expected
    assert report.values.keys().isdisjoint({"activation_func", "vocab_size"})
    assert (report.ok, [*report.missing.values()]) == (True, ["--model"])
    with_model = checked(tmp_path, summary(), gpus=8, model=QWEN3_MOE).report
    assert (with_model.complete, with_model.values["activation_func"]) == (True, "silu")


@pytest.mark.parametrize(("text", "is_read"), [("Etttttt|ttttttL", True), ("Layout('a", False)])
def test_a_summarys_layout_has_no_quotes(text, is_read, tmp_path):
    lines = summary(pipeline_model_parallel_size=2, pipeline_model_parallel_layout=text)
    report = checked(tmp_path, lines, gpus=8).report
    assert (report.ok, "pipeline_model_parallel_layout" in report.values) == (True, is_read)


def test_a_summary_that_is_not_whole_is_not_guessed_at(tmp_path):
    written_into = [f"NCCL version 2.27{line}" if EP in line else line for line in summary()]
    for lines in (summary()[:12], written_into):
        assert codes(checked(tmp_path, lines).report.errors) == ["LOG005"]


def test_bridges_yaml_comes_before_its_summary(tmp_path):
    dump = yaml.safe_dump(yaml.safe_load((FILES / "bridge/dump.yaml").read_text())).splitlines()
    result = checked(tmp_path, [*dump, "", *summary()], gpus=16)
    assert (len(result.jobs), "activation_func" in result.report.values) == (1, True)


def test_the_config_of_verls_sft(tmp_path):
    """It is printed on one line, with its interpolations unresolved."""
    defaults = copy.deepcopy(default_config("sft"))
    model = {"_target_": "verl.workers.config.HFModelConfig"} | defaults.pop("model")
    config = {"model": model, **defaults}
    config["engine"] |= {"strategy": "megatron", EP: "${trainer.n_gpus_per_node}"}
    config["trainer"] |= {"nnodes": 1, "n_gpus_per_node": 5}
    result = checked(tmp_path, [f"[rank0]: {config!r}"], model=QWEN3_MOE)
    assert result.report.values == as_its_file(tmp_path, config).values
    assert (result.job, result.report.values[EP]) == ("sft", 5)
    assert "MOE503" in codes(result.report.errors)


@pytest.mark.parametrize("is_here", [True, False])
def test_nemo_rls_overrides(is_here, tmp_path):
    path = tmp_path / "grpo.yaml"
    if is_here:
        write(tmp_path, yaml.safe_dump(nemo_rl()), path.name)
    lines = [f"Loaded configuration from: {path}", f"Overrides: ['policy.megatron_cfg.{EP}=5']"]
    report = checked(tmp_path, lines, model=QWEN3_MOE).report
    (found,) = [found for found in report.errors if found.code == "MOE503"]
    assert found.location.line == 2
    assert ("the config that the overrides apply to" in report.missing) is not is_here


def test_another_programs_overrides_are_no_job(tmp_path):
    lines = ["Loaded configuration from: absent.yaml", "Overrides: ['model.size=5']"]
    assert codes(checked(tmp_path, lines).report.errors) == ["LOG005"]


def test_slimes_table_is_the_job_of_its_script(tmp_path):
    recorded = (FILES.parents[1] / "trainers/recorded/slime.jsonl").read_text().splitlines()[0]
    parsed = json.loads(recorded)
    own = {
        "actor_num_nodes": 1,
        "rollout_batch_size": 8,
        "n_samples_per_prompt": 8,
        "rollout_max_response_len": 8192,
        "max_tokens_per_gpu": 9216,
        "rollout_num_gpus_per_engine": 3,
        "colocate": True,
        "use_dynamic_batch_size": True,
    }
    assert all(f"--{name.replace('_', '-')}" in declared() for name in own)
    megatrons = {"num_layers": 8, "hidden_size": 1024, "num_attention_heads": 16, EP: 4}
    megatrons |= {"num_experts": 8, "vocab_size": 32000, "global_batch_size": 64, "lr": 1e-6}
    flags = [
        f"--{name.replace('_', '-')} {'' if value is True else value}"
        for name, value in (megatrons | own).items()
    ]
    script = checked(tmp_path, [f"python3 train.py {' '.join(flags)}"], "job.sh")
    rows = parsed["values"] | parsed["after_parsing"] | megatrons | own
    rows |= {"world_size": 8, "max_position_embeddings": 4096, "padded_vocab_size": 32000}
    log = checked(tmp_path, table("0.16", **rows))
    for field in ("seq_length", "max_tokens_per_gpu", "moe_token_dispatcher_type"):
        assert log.report.values[field] == script.report.values[field]
    assert log.report.values["seq_length"] == 8192
    assert codes(log.report.errors) == codes(script.report.errors) != []
    assert log.jobs[0].phases
