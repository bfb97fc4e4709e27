"""Choosing a release of Megatron, and what follows from the choice."""

import dataclasses
import json
import random

import pytest
import yaml
from jsonschema import Draft7Validator

from moeconf import ConfigError, Environment, MoEConfig, json_schema, load, validate
from moeconf.classes import base
from moeconf.cli import main
from moeconf.config.catalog import off_values
from moeconf.config.versions import MINORS
from moeconf.rules import all_rules
from moeconf.rules.reference import examples
from scripts.diff_releases import differences
from tests.readers.helpers import QWEN3_MOE

BASE = {"num_layers": 8, "hidden_size": 1024, "num_attention_heads": 16, "num_moe_experts": 8}
BASE |= {"moe_ffn_hidden_size": 512, "add_bias_linear": False}


def on(version):
    return Environment(versions={"megatron-core": version})


def run(capsys, tmp_path, values, command, *options):
    (path := tmp_path / "job.yaml").write_text(yaml.safe_dump(values))
    status = main([command, str(path), *options])
    return status, capsys.readouterr().out


def test_how_many_fields_each_release_has():
    usual = off_values("0.20").keys()
    assert len(off_values("0.16").keys() - usual) == 124
    assert len(usual - off_values("0.21").keys()) == 41


@pytest.mark.parametrize(
    ("version", "dispatcher", "warned"),
    [
        (None, "allgather", False),
        (0.2, "allgather", False),
        ("0.20.7", "allgather", False),
        (0.21, "alltoall", False),
        ("0.21.0rc1+cu130", "alltoall", False),
        ("0.25", "alltoall", True),
        ("1.0", "alltoall", True),
        ("0.9", "allgather", True),
    ],
)
def test_a_version_selects_the_defaults(version, dispatcher, warned):
    for report in validate(BASE | {"megatron_version": version}), validate(BASE, env=on(version)):
        assert report.config.moe_token_dispatcher_type == dispatcher
        assert [found.code for found in report.diagnostics] == ["CFG013"] * warned


@pytest.mark.parametrize("version", ["newest", 18, True, [0, 18], "", "0."])
def test_what_is_no_version_is_one_error(version):
    assert [e.code for e in validate(BASE | {"megatron_version": version}).errors] == ["CFG002"]


def test_the_target_overrides_the_config():
    config = load(BASE | {"megatron_version": "0.21"}, env=on("0.18.2"))
    assert (config.megatron_version, config.moe_grouped_gemm) == ("0.18.2", False)
    assert config.with_overrides(hidden_size=2048).megatron_version == "0.18.2"


@pytest.mark.parametrize("minor", MINORS)
def test_a_config_survives_the_usual_copies(minor):
    config = MoEConfig(**BASE, megatron_version=minor)
    assert config.to_dict().keys().isdisjoint(off_values(minor))
    assert {name: getattr(config, name) for name in off_values(minor)} == off_values(minor)
    assert MoEConfig(**config.to_dict()) == config
    assert dataclasses.replace(config) == config


def test_a_field_that_the_release_lacks_is_refused_even_when_off():
    (found,) = validate(BASE | {"mtp_detach_heads": False}, env=on("0.16")).diagnostics
    assert found.message == "Megatron 0.16 has no mtp_detach_heads; it came in 0.19"


@pytest.mark.parametrize(
    ("edit", "option"),
    [
        ({"mtp_kl_loss_weight": 0.5}, "0.21"),
        ({"moe_use_legacy_grouped_gemm": True}, "0.16"),
        ({"moe_ncclep_static_shape": True}, "0.19"),
        ({"cross_entropy_fusion_impl": "liger"}, "0.21"),
    ],
)
def test_with_no_release_the_hint_gives_the_option(edit, option):
    (found,) = validate(BASE | edit).diagnostics
    assert f"--megatron {option}" in found.hint
    assert "Did you mean" not in found.hint


@pytest.mark.parametrize(
    ("minor", "edit", "new_name"),
    [
        ("0.21", {"hybrid_context_parallel": False}, "dynamic_context_parallel"),
        ("0.20", {"dynamic_context_parallel": False}, "hybrid_context_parallel"),
        ("0.18", {"moe_flex_dispatcher_num_sms": 24}, "moe_deepep_num_sms"),
        ("0.17", {"cuda_graph_modules": "full"}, "cuda_graph_scope"),
    ],
)
def test_a_renamed_field_gets_its_other_name_as_a_fix(minor, edit, new_name):
    (found,) = validate(BASE | edit, env=on(minor)).errors
    assert [found.fix[new_name]] == list(edit.values())
    assert validate(BASE | edit | found.fix, env=on(minor)).ok


def test_a_dump_of_another_release_gives_few_findings():
    report = validate(MoEConfig(**BASE).to_dict(), env=on("0.19"))
    assert len(report.errors) < 10
    named = {name for found in report.errors for name in found.fields}
    assert named >= off_values("0.19").keys() - off_values("0.20").keys()


def test_a_finding_names_the_default_that_caused_it():
    (found,) = validate(BASE | {"moe_enable_deepep": True}, env=on("0.21")).errors
    assert "in 0.21, moe_token_dispatcher_type defaults to" in found.message


def test_a_config_json_is_put_in_the_releases_terms():
    model = QWEN3_MOE | {"model_type": "qwen3_next"}
    for minor, variant in ("0.18", "gated_delta_net"), ("0.20", "gdn"):
        for given, keywords in (model, {}), ({"seq_length": 128}, {"model": model}):
            report = validate(given, env=on(minor), **keywords)
            assert report.errors == []
            assert report.values["experimental_attention_variant"] == variant


def test_a_trainers_pin_is_a_note(capsys, tmp_path):
    job = {"model_name_or_path": "some/model", "tensor_model_parallel_size": 2}
    status, out = run(capsys, tmp_path, job, "validate", "--strict", "-v", "--var=USE_MCA=1")
    assert status == 0
    assert "pins Megatron 0.13, so this was judged as 0.16" in out
    assert "pins" not in run(capsys, tmp_path, job, "validate", "-v", "--megatron", "0.19")[1]


def test_resolve_writes_the_release_unless_it_is_the_usual_one(capsys, tmp_path):
    for minor, written in ("0.18", "0.18"), ("0.20", None):
        out = run(capsys, tmp_path, BASE, "resolve", "--megatron", minor)[1]
        assert yaml.safe_load(out).get("megatron_version") == written
        again = run(capsys, tmp_path, yaml.safe_load(out), "resolve")[1]
        assert yaml.safe_load(again) == yaml.safe_load(out)


@pytest.mark.parametrize("minor", MINORS)
def test_explain_has_the_same_answer_in_every_release(minor, capsys, tmp_path):
    values = BASE | {"vocab_size": 1024, "moe_grouped_gemm": True}
    usual, other = (
        json.loads(run(capsys, tmp_path, values, "explain", "--format=json", *option)[1])
        for option in ([], ["--megatron", minor])
    )
    assert (other["parameters"], other["backend"]) == (usual["parameters"], usual["backend"])


def test_two_releases_show_what_an_upgrade_does(capsys, tmp_path):
    values = BASE | {"hybrid_context_parallel": False, "moe_grouped_gemm": False}
    options = ("--megatron", "0.20", "--megatron", "0.21")
    status, out = run(capsys, tmp_path, values, "validate", *options)
    assert status == 1
    assert "ok on Megatron 0.20" in out
    assert "from 0.20 to 0.21: new errors: CFG011" in out
    out = run(capsys, tmp_path, values, "validate", *options, "--format=json")[1]
    (change,) = json.loads(out)["changes"]
    assert change["values"] == {"moe_token_dispatcher_type": ["allgather", "alltoall"]}


def test_rules_are_listed_by_release(capsys):
    for minor, listed in ("0.18", False), ("0.19", True):
        main(["rule", "DEP", "--megatron", minor])
        assert ("DEP003" in capsys.readouterr().out) == listed


@pytest.mark.parametrize("minor", ["0.18", "0.21"])
def test_a_schema_knows_its_own_release(minor):
    schema = json_schema(minor)
    assert not any(f'"{name}"' in json.dumps(schema) for name in off_values(minor))
    assert schema["properties"]["moe_grouped_gemm"]["default"] == (minor == "0.21")
    validator = Draft7Validator(schema)
    assert validator.is_valid(BASE | {"cross_entropy_fusion_impl": "liger"}) == (minor == "0.21")
    assert not validator.is_valid(BASE | {"moe_extended_tp": False})
    pairs = [pair for rule in all_rules().values() if (pair := examples(rule, minor))]
    for failing, passing in random.Random(0).sample(pairs, 40):
        for config in failing, passing, failing | BASE:
            assert validator.is_valid(config) or not validate(config, env=on(minor)).ok, config


def test_the_usual_schema_leaves_another_release_alone():
    validator = Draft7Validator(json_schema())
    for version, valid in (0.21, True), ("0.21.0", True), (0.2, False), ("0.20.1", False):
        assert (
            validator.is_valid(BASE | {"megatron_version": version, "mtp_kl_loss_weight": 1})
            == valid
        )


def test_to_megatron_follows_the_installed_release(monkeypatch):
    monkeypatch.setattr(base, "build_megatron", lambda values, scopes: values)
    monkeypatch.setattr(base, "installed_version", lambda: "0.21.0")
    assert MoEConfig(**BASE).to_megatron()["moe_token_dispatcher_type"] == "allgather"
    monkeypatch.setattr(base, "installed_version", lambda: "0.16.1")
    assert MoEConfig(**BASE).to_megatron().keys().isdisjoint(off_values("0.16"))
    with pytest.raises(ConfigError, match="has no mtp_detach_heads"):
        MoEConfig(**BASE, mtp_detach_heads=False).to_megatron()


def test_the_script_lists_what_changed(tmp_path):
    bodies = {"old": "pass", "new": "assert self.size > 0, 'a message'"}
    for size, (name, body) in enumerate(bodies.items()):
        (folder := tmp_path / name / "megatron/core").mkdir(parents=True)
        source = f"class C:\n  size: int = {size}\n  def check(self):\n    if self.on: {body}\n"
        (folder / "model_parallel_config.py").write_text(source)
    lines = differences(tmp_path / "old", tmp_path / "new")
    assert [line.replace("model_parallel_config.py: ", "") for line in lines if line[0] != "#"] == [
        "- C.size: int = 0",
        "+ C.size: int = 1",
        "+ if self.on: assert self.size > 0",
    ]
