"""ms-swift's generated table and its reader, against what its real parser made of command lines.

`python -m scripts.trainer_tables.swift PATH` writes the recording.
"""

import json
import shlex
import typing
from pathlib import Path

import pytest

from moeconf.readers.values import FIELDS
from moeconf.trainers.common.tables import load_releases, load_table
from moeconf.trainers.swift import launch, table
from moeconf.trainers.swift.stages import STAGES
from moeconf.trainers.swift.view import SwiftView
from tests.readers.helpers import check

PACKAGE = "moeconf.trainers.swift"
LINES = (Path(__file__).parent / "recorded" / "swift.jsonl").read_text().splitlines()
*PARSES, BRIDGE = map(json.loads, LINES)
DEFAULTS = {parse["subcommand"]: parse["values"] for parse in PARSES if not parse["words"]}


def script(parse):
    return shlex.join(["megatron", parse["subcommand"], *parse["words"]])


def unwrapped(value):
    return value[0] if isinstance(value, list) and len(value) == 1 else value


@pytest.mark.parametrize("stage", STAGES)
def test_each_default_is_the_real_parsers(stage):
    declared = table.declared(stage)
    found = {name: option.default for name, option in declared.items() if not option.dest}
    assert json.dumps(found, sort_keys=True) == json.dumps(DEFAULTS[stage], sort_keys=True)


def test_the_defaults_of_mcore_bridge_are_its_own():
    assert load_table(PACKAGE).sections["mcore_bridge"] == BRIDGE["mcore_bridge"]


def test_words_come_to_what_the_real_parser_makes_of_them(tmp_path, monkeypatch):
    seen = []

    def keep(parsed, file, fill=launch.fill):
        seen.append({name: unwrapped(parsed[name]) for name in parsed.defaults})
        return fill(parsed, file)

    monkeypatch.setattr(launch, "fill", keep)
    accepted = [parse for parse in PARSES if parse["values"] is not None]
    assert len(accepted) > 80
    for parse in accepted:
        seen.clear()
        check(tmp_path, script(parse), "job.sh")
        real = DEFAULTS[parse["subcommand"]] | parse["values"]
        expected = {table.FIELD_OF.get(name, name): unwrapped(real[name]) for name in table.OPTIONS}
        for field, unless_given in {"cp_comm_type": "p2p", "moe_aux_loss_coeff": 0}.items():
            if expected[field] is None:
                expected[field] = unless_given
        if parse["subcommand"] == "export":  # which turns it on after parsing
            del expected["sequence_parallel"], seen[0]["sequence_parallel"]
        assert seen[0] == expected, script(parse)


def test_words_that_the_real_parser_refuses_are_an_error(tmp_path):
    refused = [parse for parse in PARSES if parse["values"] is None]
    assert len(refused) > 10
    for parse in refused:
        messages = [found.message for found in check(tmp_path, script(parse), "job.sh").errors]
        assert any("wrong" in message for message in messages), script(parse)


@pytest.mark.parametrize("stage", STAGES)
def test_each_option_that_the_reader_names_exists(stage):
    assert table.declared(stage).keys() >= table.OPTIONS | table.MEGATRON_ONLY


def test_each_option_that_is_named_as_a_field_is_read():
    options = {name for stage in STAGES for name in table.declared(stage)}
    assert options & FIELDS.keys() <= table.FIELD_OF.keys()
    assert set(table.FIELD_OF.values()) <= FIELDS.keys()


def test_the_view_has_the_types_of_the_table():
    for name in table.OWN:
        option = table.declared("sft")[name]
        kind = {"int": int, "float": float, "bool": bool, "text": str}[option.kind]
        if option.nargs == "+":
            kind = list[kind]
        if option.default is None:
            kind = kind | None
        assert typing.get_type_hints(SwiftView)[name] == kind, name


def test_no_option_of_ms_swift_is_taken_for_a_slip(tmp_path):
    others = table.declared("rlhf").keys() - table.OPTIONS
    words = " ".join(f"--{name}" for name in sorted(others) if not name.startswith("no_"))
    assert check(tmp_path, f"megatron rlhf --model a/b {words}", "job.sh").diagnostics == []


def test_the_table_knows_the_subcommands_of_each_release():
    releases = load_releases(PACKAGE)
    assert tuple(load_table(PACKAGE).sections["subcommands"]) == STAGES
    assert list(releases["3.2.2"]["subcommands"]) == ["sft", "pt"]
    assert list(releases["3.9.3"]["subcommands"]) == ["sft", "pt", "rlhf"]
