"""`moeconf diff`."""

import json

import pytest

from moeconf import Environment, explain
from tests.cli.jobs import GOOD, LAUNCH, TP_3
from tests.fixes.formats import FORMATS, MODEL
from tests.trainers.verl_jobs import GRPO

FLAT = GOOD + "vocab_size: 1024\nseq_length: 512\nmicro_batch_size: 1\n"
TP = "tensor_model_parallel_size"


def rows(compared, kind="settings"):
    return {row["name"]: (row["a"], row["b"]) for row in compared[kind]}


def test_settings_parameters_and_memory(cli):
    files = {"a.yaml": FLAT, "b.yaml": FLAT.replace("layers: 8", "layers: 16") + f"{TP}: 2\n"}
    compared = json.loads(cli("diff a.yaml b.yaml --gpus 2 --format json", files).out)
    stated = {row["name"]: row["affects"] for row in compared["settings"] if row["stated"]}
    assert stated == {"num_layers": "model", TP: "layout"}
    a, b = (explain(path, env=Environment(2)) for path in files)
    for section, name in (("parameters", "total"), ("memory", "peak")):
        one, other = a[section][name], b[section][name]
        assert compared[section][name] == {"a": one, "b": other, "change": other - one}
    status, out, _ = cli("diff a.yaml b.yaml --gpus 2")
    assert status == 0
    assert ["num_layers", "8", "16", "model"] in map(str.split, out.splitlines())
    assert f"+{b['parameters']['total'] - a['parameters']['total']:,} (+" in out


@pytest.mark.parametrize("name", FORMATS)
def test_a_file_of_each_format_differs_from_its_edit_by_that(cli, name):
    form = FORMATS[name]
    changes = form.check(form.text()).jobs[0].changes({TP: 2})
    files = {f"a/{form.name}": form.text(), f"b/{form.name}": form.text(changes)}
    files["m.json"] = json.dumps(MODEL)
    command = f"diff a/{form.name} {{}}/{form.name}" + " --model m.json" * bool(form.model)
    assert "No setting differs." in cli(command.format("a"), files).out
    compared = json.loads(cli(command.format("b") + " --format json").out)
    assert rows(compared).get(TP) == (1, 2) or TP in compared["not_compared"]
    assert compared["other_settings"] == []


def test_a_script_and_its_log(cli):
    values = {"num_layers": 8, "hidden_size": 1024, "num_attention_heads": 16, TP: 2}
    values |= {"lr": 0.0001, "min_lr": 0.0, "data_parallel_size": 4, "world_size": 8}
    log = "".join(f"[rank0]:  {name} ........ {value}\n" for name, value in values.items())
    files = {"run.sh": f"{LAUNCH} --lr 1e-4 --min-lr 1e-5 --seed 1", "job.log": log}
    compared = json.loads(cli("diff run.sh job.log --format json", files).out)
    assert rows(compared)[TP] == (1, 2)
    assert rows(compared, "other_settings") == {"min_lr": (1e-5, 0.0)}
    assert "seq_length" in compared["not_compared"]


def test_settings_without_a_field_are_compared_as_written(cli):
    files = {
        "a.sh": f"{LAUNCH} --lr 1e-4 --seed 1",
        "b.sh": f"R=3e-4\n{LAUNCH} --lr=$R --log-energy",
    }
    compared = json.loads(cli("diff a.sh b.sh --format json", files).out)
    expected = {"lr": (1e-4, 3e-4), "seed": (1, None), "log_energy": (None, True)}
    assert rows(compared, "other_settings") == expected


def test_each_file_has_its_own_options_and_its_other_launches(cli):
    files = {
        "a.sh": f"# moeconf: --gpus 8\n{LAUNCH}\n{LAUNCH} --bf16",
        "b.sh": f"# moeconf: --gpus 4 --megatron 0.19\n\n{LAUNCH}\n{LAUNCH} --fp16",
    }
    compared = json.loads(cli("diff a.sh b.sh --format json", files).out)
    assert rows(compared).items() >= {"gpus": (8, 4), "megatron": ("0.20", "0.19")}.items()
    assert rows(compared["other_jobs"][0])["fp16"] == (False, True)


def test_a_job_with_errors_is_compared_and_one_that_is_unreadable_is_not(cli):
    status, out, err = cli("diff a.yaml b.yaml", {"a.yaml": GOOD, "b.yaml": TP_3})
    assert status == 1
    assert [TP, "1", "3", "layout"] in map(str.split, out.splitlines())
    assert "PAR002" in err
    status, out, err = cli("diff a.yaml missing.yaml")
    assert (status, out) == (1, "")
    assert "cannot read missing.yaml" in err


def test_a_phase_that_one_job_lacks_is_not_called_unknown(cli):
    files = {"a.yaml": FLAT, "b.sh": " ".join(GRPO)}
    lines = cli("diff a.yaml b.sh", files).out.splitlines()
    (row,) = (line for line in lines if line.startswith("  in rollout"))
    assert row.split()[:5] == ["in", "rollout", "no", "such", "phase"]
