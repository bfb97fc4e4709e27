"""Jobs whose model is taken from the catalogue, or downloaded."""

import json
import subprocess
import sys

import pytest

from moeconf import Environment, validate
from moeconf.checking import check
from moeconf.cli import main
from moeconf.readers.catalogue import look_up

NAME = "Qwen3-30B-A3B"
VERL = """python3 -m verl.trainer.main_ppo --config-name=ppo_megatron_trainer \\
  actor_rollout_ref.model.path={model} actor_rollout_ref.actor.use_dynamic_bsz=True \\
  actor_rollout_ref.actor.megatron.expert_model_parallel_size=8 \\
  trainer.n_gpus_per_node=8 trainer.nnodes=1 {more}
"""
SWIFT = "NPROC_PER_NODE=8 megatron sft --model {model} --expert_model_parallel_size 8 {more}\n"
SLIME = "python3 train.py --hf-checkpoint {model} --actor-num-gpus-per-node 8 {more}\n"
FLAGS_OF_QWEN3_4B = """--num-layers 36 --hidden-size 2560 --ffn-hidden-size 9728 --swiglu \\
  --num-attention-heads 32 --norm-epsilon 1e-6 --rotary-base 1000000"""
OVERRIDES = "+actor_rollout_ref.actor.megatron.override_transformer_config"


@pytest.fixture(autouse=True)
def no_model_anywhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def script(tmp_path):
    def write(template, model=f"/models/{NAME}", more=""):
        (tmp_path / "job.sh").write_text(template.format(model=model, more=more))
        return "job.sh"

    return write


def save(folder, config):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def shortened(name, layers):
    return look_up(name).config | {"num_hidden_layers": layers}


@pytest.mark.parametrize("template", [VERL, SWIFT, SLIME], ids=["verl", "swift", "slime"])
@pytest.mark.parametrize("model", [f"Qwen/{NAME}", f"/m/{NAME}/", f'"$(pick_disk)/m/{NAME}"'])
def test_a_name_makes_the_check_complete_and_the_verdict_says_so(script, capsys, template, model):
    path = script(template, model)
    checked = check(path)
    assert (checked.report.errors, checked.report.missing) == ([], {})
    assert checked.report.values["num_moe_experts"] == 128
    assert list(checked.report.matched_by_name.values()) == [NAME]
    assert [job.matched_by_name for job in checked.jobs_with({})] == [True]
    assert main(["validate", path, "--require-complete"]) == 0
    assert f"matched by name to {NAME}" in capsys.readouterr().out


@pytest.mark.parametrize("template", [VERL, SWIFT], ids=["verl", "swift"])
@pytest.mark.parametrize("model", [f"/m/{NAME}-5layer", f"/m/{NAME}$(tag)", "/m/$(pick)"])
def test_another_name_leaves_the_architecture_open(script, template, model):
    report = validate(script(template, model))
    assert "the architecture" in report.missing
    assert report.matched_by_name == {}


def test_a_name_that_depends_on_an_unknown_branch_is_no_match(script):
    choice = f"if probe; then M=/m/Qwen3-8B; else M=/m/{NAME}; fi\n"
    assert "the architecture" in validate(script(choice + VERL, "$M")).missing


@pytest.mark.parametrize("option", [None, NAME])
def test_a_real_config_wins(script, tmp_path, option):
    folder = save(tmp_path / "m" / NAME, shortened(NAME, 5))
    report = validate(script(VERL, folder), model=option)
    assert (report.values["num_layers"], report.matched_by_name) == (5, {})


def test_a_real_config_that_cannot_be_read_is_not_replaced(script, tmp_path):
    folder = save(tmp_path / "m" / NAME, {"model_type": "something_new"})
    assert "the architecture" in validate(script(VERL, folder)).missing


def test_a_folder_without_a_config_is_matched(script, tmp_path):
    (tmp_path / NAME).mkdir()
    assert validate(script(VERL, NAME)).complete
    assert validate({"bf16": True}, model=NAME).values["num_layers"] == 48
    [error] = validate({"bf16": True}, model=tmp_path).errors
    assert "a folder without a config.json" in error.message


def test_the_option_takes_a_name(script):
    assert validate(script(VERL, "/m/run-17"), model=NAME.lower()).complete
    flags = validate(["--tensor-model-parallel-size", "1"], model=NAME)
    assert (flags.values["hidden_size"], flags.matched_by_name) == (2048, {NAME: NAME})
    [error] = validate({"bf16": True}, model=f"{NAME}-5layer").errors
    assert "moeconf models" in error.hint


def test_an_impossible_layout_stays_an_error(script):
    more = "actor_rollout_ref.actor.megatron.expert_model_parallel_size=3"
    report = validate(script(VERL, more=more), env=Environment(gpus=24))
    assert any("num_moe_experts" in error.fields for error in report.errors)


@pytest.mark.parametrize(
    ("template", "name", "more"),
    [
        (SLIME, "Qwen3-4B-Instruct-2507", FLAGS_OF_QWEN3_4B),
        (SLIME, "Qwen3-4B", f"{FLAGS_OF_QWEN3_4B} --allgather-cp --context-parallel-size 2"),
        (VERL, NAME, "actor_rollout_ref.model.mtp.enable=True"),
        (VERL, "Moonlight-16B-A3B", f"{OVERRIDES}.num_layers=4"),
    ],
)
def test_a_disagreement_is_an_error_only_with_a_real_config(script, tmp_path, template, name, more):
    real = validate(script(template, save(tmp_path / "real", look_up(name).config), more))
    [error] = real.errors
    path = script(template, f"/m/{name}", more)
    matched = validate(path)
    assert matched.errors == []
    [warning] = [found for found in matched.warnings if error.code in (found.code, found.message)]
    assert "matched by name" in warning.message
    assert warning.fix is None
    ignoring = check(path, ignore=frozenset([error.code]))
    assert error.code not in [found.code for found in ignoring.report.diagnostics]


def test_an_unconfirmed_value_is_open_and_is_not_compared(script):
    name = "Qwen2.5-32B-Instruct"
    report = validate(script(VERL.replace("size=8", "size=1"), name))
    assert report.complete
    assert "layernorm_epsilon" not in report.values
    flags = "--num-layers 64 --norm-epsilon 1e-3"
    found = validate(script(SLIME, name, f"{flags} --hidden-size 5120 --num-attention-heads 40"))
    assert not any("layernorm_epsilon" in each.fields for each in found.diagnostics)


@pytest.mark.parametrize(
    ("name", "override", "field", "value"),
    [
        (NAME, "num_hidden_layers=4", "num_layers", 4),
        ("Qwen3.5-35B-A3B", "text_config.num_experts=64", "num_moe_experts", 64),
        ("Kimi-VL-A3B", "text_config.rms_norm_eps=0.5", "layernorm_epsilon", 0.5),
    ],
)
def test_overrides_of_the_config_apply_to_an_entry(script, name, override, field, value):
    more = "actor_rollout_ref.actor.megatron.vanilla_mbridge=True "
    more += f"+actor_rollout_ref.model.override_config.{override}"
    report = validate(script(VERL, name, more))
    assert (report.values[field], report.matched_by_name) == (value, {name: name})


def test_bridge_builds_deepseek_v4_with_its_published_layers(script):
    env = Environment(versions={"megatron-core": "0.21"})
    report = validate(script(VERL, "DeepSeek-V4-Flash"), env=env)
    assert (report.values["num_layers"], report.values["is_hybrid_model"]) == (43, False)


def test_the_catalogue_is_loaded_only_for_a_name(tmp_path):
    (tmp_path / "flat.yaml").write_text("num_layers: 2\nhidden_size: 8\nnum_attention_heads: 2\n")
    code = "import sys; from moeconf.cli import main; main(['validate', 'flat.yaml']); "
    code += "sys.exit(any('catalogue' in m or 'huggingface_hub' in m for m in sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_the_command_lists_and_shows(capsys):
    assert main(["models"]) == 0
    [row] = [line for line in capsys.readouterr().out.splitlines() if line.startswith(f"{NAME} ")]
    assert row.split()[:5] == [NAME, "qwen3_moe", "30.5B", "-Base", "-FP8"]
    assert main(["models", "/m/qwen3-4b-instruct-2507"]) == 0
    assert "rope_theta: 5000000" in capsys.readouterr().out
    assert main(["models", "gpt-oss", "--format", "json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["models"]) == 4
    with pytest.raises(SystemExit, match="2"):
        main(["models", "Qwen3-30B-A3B-5layer"])
    assert "has no model" in capsys.readouterr().err


@pytest.fixture
def requests(monkeypatch, tmp_path):
    """What a stand-in for the hub was asked for. It has one model, with 6 layers."""
    library, asked = pytest.importorskip("huggingface_hub"), []

    def download(name, file):
        asked.append((name, file))
        if name != "lab/own-model":
            raise OSError("no route\nto the hub")
        folder = tmp_path / "cache" / "models--lab--own-model" / "snapshots" / "abc"
        return f"{save(folder, shortened(NAME, 6))}/{file}"

    monkeypatch.setattr(library, "hf_hub_download", download)
    return asked


def verdict(capsys, *words):
    main(["validate", *words, "--format", "json"])
    return json.loads(capsys.readouterr().out)["files"][0]


def test_the_hub_is_asked_only_on_request_and_once(script, capsys, requests):
    path = script(VERL, "lab/own-model")
    assert not verdict(capsys, path)["complete"]
    assert requests == []
    for options in (["--download"], ["--download"], []):
        assert verdict(capsys, path, *options)["complete"]
    assert requests == [("lab/own-model", "config.json")]


def test_the_hub_is_not_asked_for_a_folder(script, capsys, requests, tmp_path):
    (tmp_path / "m" / NAME).mkdir(parents=True)
    for model in (f"/m/{NAME}", f"m/{NAME}", NAME):
        assert verdict(capsys, script(VERL, model), "--download")["complete"]
    assert requests == []


def test_a_failed_download_is_reported(script, capsys, requests):
    failing = "actor_rollout_ref.actor.megatron.expert_model_parallel_size=3"
    found = verdict(capsys, script(VERL, f"Qwen/{NAME}", failing), "--download")
    assert found["matched_by_name"] == {f"Qwen/{NAME}": NAME}
    assert any("could not be downloaded: no route to the hub" in note for note in found["notes"])
    assert len(requests) == 1  # though the search for a fix reads the file again and again
    found = verdict(capsys, script(VERL), "--model", "lab/other", "--download")
    assert "could not be downloaded" in found["diagnostics"][0]["message"]


def test_downloading_without_the_library_is_refused(script, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(SystemExit, match="2"):
        main(["validate", script(VERL), "--download"])
    assert "pip install huggingface_hub" in capsys.readouterr().err
