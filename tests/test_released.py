"""What release 0.2.0 (commit 8f8ebeb) offered keeps working. Later releases may add to it freely.

That release wrote tests/released/interface.json. Do not regenerate it to pass a test.
"""

import importlib
import json

import pytest

import moeconf
from tests.released import interface, layers
from tests.released.interface import HERE, find, run

RELEASED = json.loads((HERE / "interface.json").read_text())
# The changelog has the upgrade steps for these.
RETIRED_CODES = {"CTX012", "FIL008", "RES007", "VAR022"}
DELETED_KEYS = ("memory.plain_optimizer", "memory.distributed_optimizer", "memory.leaves_out")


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
    kept = {key for key in RELEASED["json_keys"][command] if not key.startswith(DELETED_KEYS)}
    assert kept - set(interface.json_keys(command)) == set()


def test_every_rule_keeps_its_code_and_its_name():
    today = interface.rule_names()
    kept = {code: name for code, name in RELEASED["rules"].items() if code not in RETIRED_CODES}
    assert {code: today.get(code) for code in kept} == kept


def test_a_retired_code_is_never_used_again():
    assert RETIRED_CODES.isdisjoint(interface.rule_names())


def test_every_code_is_accepted_by_ignore():
    assert run("validate", "model.yaml", "--ignore", ",".join(RELEASED["rules"]))[0] == 0


def test_the_schema_keeps_its_rules():
    assert set(RELEASED["schema_codes"]) - set(interface.schema_codes()) == set()
