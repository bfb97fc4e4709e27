"""What release 0.1.0 (commit 4669ef3) offered keeps working. Later releases only add to it.

The data in tests/released/ was written by that release. Do not regenerate it to pass a test.
"""

import importlib
import json

import pytest
import torch

import moeconf
from tests.released import interface, layers
from tests.released.interface import HERE, find, run

RELEASED = json.loads((HERE / "interface.json").read_text())


@pytest.fixture(scope="module")
def stored():
    return torch.load(HERE / "layers.pt", weights_only=True)


def test_names_are_still_exported():
    for path in RELEASED["names"]:
        find(path)
        package, _, name = path.partition(":")
        if package in interface.PACKAGES and "." not in name and not name.startswith("_"):
            assert name in importlib.import_module(package).__all__


def test_documented_attributes_remain():
    objects = layers.documented_objects()
    missing = [
        f"{owner}.{name}"
        for owner, names in RELEASED["attributes"].items()
        for name in names
        if not hasattr(objects[owner], name)
    ]
    assert not missing


def test_exceptions_keep_their_bases():
    assert issubclass(moeconf.ConfigError, ValueError)
    assert issubclass(moeconf.ConfigWarning, UserWarning)


@pytest.mark.parametrize("path", RELEASED["signatures"])
def test_a_signature_only_gains_optional_arguments(path):
    released, today = RELEASED["signatures"][path], interface.arguments(find(path))
    positional = [argument for argument in released if "positional" in argument[1]]
    assert today[: len(positional)] == positional
    assert [argument for argument in released if argument not in today] == []
    added = [argument for argument in today if argument not in released]
    assert [name for name, kind, *default in added if not default and "var_" not in kind] == []


@pytest.mark.parametrize("name", RELEASED["fields"])
def test_a_config_class_keeps_its_fields_and_their_defaults(name):
    released, today = RELEASED["fields"][name], interface.field_defaults(getattr(moeconf, name))
    assert {field: today.get(field) for field in released} == released
    assert [field for field in today.keys() - released.keys() if today[field] == "required"] == []


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_command_keeps_its_flags(command):
    assert set(RELEASED["flags"][command]) - set(interface.flags(command)) == set()


@pytest.mark.parametrize("command", RELEASED["json_keys"])
def test_json_output_keeps_its_keys(command):
    assert set(RELEASED["json_keys"][command]) - set(interface.json_keys(command)) == set()


def test_every_rule_is_explained_under_its_code_and_its_name():
    def heading(asked):
        status, text = run("rule", asked)
        return status, text.partition("\n")[0].partition(" ")[0]

    lost = [
        asked
        for code, name in RELEASED["rules"].items()
        for asked in (code, name)
        if code not in ("CTX012", "RES007", "VAR022", "FIL008") and heading(asked) != (0, code)
    ]
    assert not lost


def test_every_code_is_accepted_by_ignore():
    assert run("validate", "model.yaml", "--ignore", ",".join(RELEASED["rules"]))[0] == 0
    assert run("validate", "model.yaml", "--ignore", "XYZ001")[0] == 0


def test_the_same_rules_reach_the_schema():
    added = ["CLS501", "CLS502", "CLS503", "CLS505", "FUS510", "OPT513"]
    added += [f"OPT{number}" for number in range(501, 509)]
    assert interface.schema_codes() == sorted(RELEASED["schema_codes"] + added)


@pytest.mark.parametrize("variant", layers.VARIANTS)
@pytest.mark.parametrize("form", ["state_dict", "megatron_state_dict"])
def test_stored_weights_load_strictly_and_give_the_same_output(stored, variant, form):
    saved = stored[variant]
    layer = layers.build(saved["config"])
    getattr(layer, f"load_{form}")(saved[form])  # both refuse a missing or an extra key
    torch.testing.assert_close(getattr(layer, form)(), saved[form], rtol=0, atol=0)
    torch.testing.assert_close(layer(saved["x"], input_ids=saved["input_ids"]), saved["y"])


@pytest.mark.parametrize("variant", layers.VARIANTS)
def test_a_pickled_layer_still_trains(stored, variant):
    saved = stored[variant]
    layer = layers.unpickled(saved["pickle"], moeconf.MoEConfig(**saved["config"]))
    y = layer(saved["x"], input_ids=saved["input_ids"])
    torch.testing.assert_close(y, saved["y"])
    y.sum().backward()
    assert layer.statistics().tokens_per_expert.sum() == 2 * saved["input_ids"].numel()
    layer.finish_step()
    assert layer.statistics().tokens_per_expert.sum() == 0
    assert layer.share == layers.build(saved["config"]).share
