"""The schema never flags a flat file that `validate` accepts."""

import json
import random

import pytest
import yaml

from moeconf import Environment, validate
from moeconf.rules import all_rules
from moeconf.rules.reference import examples
from tests.config.corpus import CASES
from tests.schema.helpers import DENSE, FIELDS, ROOT, edited, flagged, rule_validators, validator

PASSING = {code: pair[1] for code, rule in all_rules().items() if (pair := examples(rule))}
CONFIGS = [yaml.safe_load(path.read_bytes()) for path in sorted(ROOT.glob("configs/*.yaml"))]


def assert_sound(configs, at_least):
    distinct = {json.dumps(config, sort_keys=True): config for config in configs}
    accepted = [config for config in distinct.values() if validate(config).ok]
    assert len(accepted) >= at_least
    assert [(faults, config) for config in accepted if (faults := flagged(config))] == []


def test_what_megatron_accepts():
    assert_sound([case["config"] for case in CASES if case["verdict"] == "accept"], at_least=700)


def test_the_shipped_configs_as_written_and_resolved():
    resolved = [validate(config).config.to_dict() for config in CONFIGS]
    assert_sound(CONFIGS + resolved, at_least=2 * len(CONFIGS))
    assert all(map(validator().is_valid, CONFIGS + resolved))


def test_the_fixed_forms_of_late_failures():
    lines = (ROOT / "tests/launch/late_failures.jsonl").read_text(encoding="utf-8").splitlines()
    cases = map(json.loads, lines)
    assert_sound([case["config"] | case["fixed"]["config"] for case in cases], at_least=50)


def test_passing_examples():
    assert_sound(PASSING.values(), at_least=200)


def test_random_edits_of_valid_configs():
    rng = random.Random(0)
    own = [config for config in PASSING.values() if config.keys() <= FIELDS.keys()]
    starts = rng.choices([*own, *CONFIGS * 10], k=400)
    configs = [edited(rng, start, [*start, *rng.sample(list(FIELDS), 8)]) for start in starts]
    assert_sound(configs, at_least=100)


def interpolated(config, name, entry=None):
    """The same config, with one value or one entry of a list behind an interpolation."""
    value = config.get(name, FIELDS[name].default)
    if entry is None:
        return config | {name: "${held}", "held": value}
    return config | {name: [*value[:entry], "${held}", *value[entry + 1 :]], "held": value[entry]}


def test_no_rule_takes_an_unresolved_value_for_another():
    for code, check in rule_validators().items():
        failing, passing = examples(all_rules()[code])
        for name in failing | passing:
            assert check.is_valid(interpolated(passing, name)), (code, name)
            value = passing.get(name)
            for entry in range(len(value)) if isinstance(value, list) else ():
                assert check.is_valid(interpolated(passing, name, entry)), (code, name, entry)
            if type(value) in (int, float):
                assert check.is_valid(passing | {name: str(value)}), (code, name)


def test_every_field_may_be_an_interpolation(tmp_path):
    resolved = validate(CONFIGS[0]).config.to_dict()
    assert resolved.keys() == FIELDS.keys() - {"megatron_version"}
    config = {name: f"${{held.{name}}}" for name in resolved} | {"held": resolved}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert validate(tmp_path / "config.json").ok
    assert flagged(config) == set()


@pytest.mark.parametrize(
    "text",
    [
        "$schema: moeconf.schema.json",
        "layernorm_epsilon: 1e-5",
        "ffn_hidden_size: '4096'",
        "ffn_hidden_size: 4.096e3",
        "flash_attention_version: '3'",
        "ffn_hidden_size: ${hidden_size}",
        "tensor_model_parallel_size: ${TP}",
        "tensor_model_parallel_size: ${oc.decode:${oc.env:TP}}",
        "window_size: ['${hidden_size}', '0']",
        "init_method: {std: '${init_method_std}'}\ninit_method_std: 0.01",
        "moe_backend: {cuda: '${oc.env:BACKEND,torch}'}",
        "normalization: RMS${oc.env:UNSET_SUFFIX,Norm}",
        "num_moe_experts: 8\nmoe_layer_freq: ([0]*3+[1]*5)",
        "num_moe_experts: 8\nmoe_layer_freq: ([0]+[1]*${rest})\nrest: 7",
        "width: 2048\nffn_hidden_size: ${width}",
        "width: 2048\nffn_hidden_size: ${oc.select:width,1024}",
        "width: 2048\nffn_hidden_size: ${oc.env:UNSET_WIDTH,${width}}",
        "reach: 128\nwindow_size: ['${reach}', 0]",
        "x-width: &width 2048\nffn_hidden_size: *width",
        "_width: &width 2048\nffn_hidden_size: *width",
        "common: &common {ffn_hidden_size: 2048}\n<<: *common",
        "num_moe_experts: 8\nmoe_router_topk: 9\nignored_rules: [RTR501]",
        "num_moe_experts: 8\nmoe_router_topk: 9\nignored_rules: ['${_code}']\n_code: RTR501",
        "num_moe_experts: 8\nmoe_router_topk: 9\nignored_rules: ${_codes}\n_codes: [RTR501]",
    ],
)
def test_other_spellings(text, tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(yaml.safe_dump(DENSE) + text)
    assert validate(path, env=Environment(variables={"TP": "2"})).errors == []
    assert flagged(yaml.safe_load(path.read_text())) == set()
