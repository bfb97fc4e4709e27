"""The file, the command, and what the schema says of single keys."""

import json
import subprocess
import sys

import pytest
from jsonschema import Draft7Validator

from moeconf import json_schema
from moeconf.cli import main
from moeconf.config.typecheck import Choice
from moeconf.schema.fields import options
from tests.schema.helpers import (
    DENSE,
    FIELDS,
    ROOT,
    SCHEMA_FILE,
    flagged,
    passes_type_check,
    validator,
)


def test_the_committed_file_is_current(capsys):
    assert main(["schema"]) == 0
    printed = capsys.readouterr().out
    assert json.loads(printed) == json_schema()
    if printed != SCHEMA_FILE.read_text(encoding="utf-8"):
        pytest.fail("stale: run `python -m moeconf schema > schema/moeconf.schema.json`")


def test_it_is_draft_07():
    schema = json_schema()
    assert schema["$schema"] == Draft7Validator.META_SCHEMA["$id"]
    Draft7Validator.check_schema(schema)


def test_callers_get_copies_of_their_own():
    json_schema()["properties"]["ignored_rules"]["default"].append("MOE503")
    assert json_schema()["properties"]["ignored_rules"]["default"] == []


def test_validate_and_help_do_not_import_it():
    script = (
        "import sys; from moeconf.cli import build_parser, main; build_parser();"
        "sys.exit(main(['validate', 'configs/tiny.yaml']) or 'moeconf.schema' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_each_config_names_it(path):
    comment, _, target = path.read_text(encoding="utf-8").splitlines()[0].partition("=")
    assert comment == "# yaml-language-server: $schema"
    assert (path.parent / target).resolve() == SCHEMA_FILE.resolve()


def test_every_field_is_described():
    properties = json_schema()["properties"]
    assert properties.keys() == FIELDS.keys()
    for name, schema in properties.items():
        field = FIELDS[name]
        assert schema["description"], name
        assert schema.get("default", ...) == (... if field.required else field.default), name
        assert ("deprecationMessage" in schema) == bool(field.deprecated), name


VALUES = [
    *(None, True, False, -2, -1, 0, 1, 2, 3.0, 0.5, 1.5, 100_001, "bogus", "true", "", "[1]*8"),
    *([], [0], [-2], [1, 2], [1, 2, 3], [0.5], [None], ["bogus"], [["decoder"]], [True]),
    *({}, {"bogus": 1}, {"std": 0.1}, {"std": -1}, {"num_streams": 2}, {"cuda": "torch"}),
    *({"cuda": "bogus"}, {"num_streams": 2, "bogus": 1}),
]


def test_each_field_takes_what_the_type_check_takes():
    for name, schema in validator().schema["properties"].items():
        shapes = [getattr(option, "item", option) for option in options(FIELDS[name].shape)]
        choices = [c for shape in shapes if isinstance(shape, Choice) for c in shape.choices]
        check = Draft7Validator(schema)
        for value in [*VALUES, *choices, choices]:
            if value == 3.0 and 3 in choices:  # JSON does not tell the two apart
                continue
            if name == "megatron_version" and type(value) in (int, float):  # nor 1 and 1.0
                continue
            assert check.is_valid(value) == passes_type_check(name, value), (name, value)


@pytest.mark.parametrize(
    ("edit", "fault"),
    [
        ({"hidden_dropuot": 0.0}, "CFG001"),
        ({"num_layers_": 8}, "CFG001"),
        ({"recompute_module": ["moe"]}, "CFG001"),
        ({"hidden_dropuot": 0.0, "ffn_hidden_size": "${hidden_size}"}, "CFG001"),
        ({"hidden_dropuot": 0.0, "ffn_hidden_size": "${oc.env:WIDTH}"}, "CFG001"),
        ({"moe_token_dispatcher_type": "a2a"}, "moe_token_dispatcher_type"),
        ({"tensor_model_parallel_size": 0}, "tensor_model_parallel_size"),
        ({"bf16": "true"}, "bf16"),
    ],
    ids=str,
)
def test_a_faulty_key_is_flagged(edit, fault):
    assert flagged(DENSE | edit) == {fault}


def test_a_missing_key_is_flagged():
    assert flagged({"num_layers": 8, "hidden_size": 1024}) == {"required"}


@pytest.mark.parametrize("value", [60, "text", None, [1]], ids=str)
def test_plain_jsonschema_names_an_unknown_key(value):
    [error] = validator().iter_errors(DENSE | {"$schema": "s.json", "num_layer": value})
    assert error.message == "Additional properties are not allowed ('num_layer' was unexpected)"


@pytest.mark.parametrize("helper", [{"x-width": 4096}, {"common": {"bf16": True}}], ids=str)
def test_beside_a_helper_it_blames_only_the_unknown_key(helper):
    assert validator().is_valid(DENSE | helper)
    [error] = validator().iter_errors(DENSE | helper | {"num_layer": 60})
    assert list(error.path) == ["num_layer"]
    assert error.message == '"a field\'s name as the key" was expected'
