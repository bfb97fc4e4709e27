"""slime's generated table and its reader, against what its real parsers made of command lines.

`python -m scripts.trainer_tables.slime PATH` writes the recording.
"""

import json
import typing
from pathlib import Path

import pytest

from moeconf.readers.megatron.words import uses_in_words
from moeconf.readers.reading import Reading
from moeconf.releases import release
from moeconf.syntax.commands import Word
from moeconf.trainers.common.tables import load_table
from moeconf.trainers.slime import table
from moeconf.trainers.slime.flags import OwnFlags
from moeconf.trainers.slime.unknown import is_passed_over, report_unknown_flags
from moeconf.trainers.slime.view import SlimeView

LINES = (Path(__file__).parent / "recorded" / "slime.jsonl").read_text().splitlines()
FIRST, *PARSES = map(json.loads, LINES)
DEFAULTS = FIRST["values"] | {"rollout_batch_size": None}  # which the first line had to give
SECTIONS = load_table("moeconf.trainers.slime").sections
MEGATRON = release("0.16").flags


def uses_in(words):
    return uses_in_words([Word(word) for word in words], MEGATRON)


@pytest.mark.parametrize("section", ["flags", "sglang_flags", "megatron_flags"])
def test_each_default_is_the_real_parsers(section):
    for flag, row in SECTIONS[section].items():
        dest = row.get("dest", flag[2:].replace("-", "_"))
        assert json.dumps(row.get("default")) == json.dumps(DEFAULTS[dest]), flag


def test_the_defaults_of_megatrons_flags_are_those_that_slime_leaves():
    defaults = MEGATRON.defaults | SECTIONS["megatron_defaults"]
    assert defaults == {dest: DEFAULTS[dest] for dest in defaults}
    assert SECTIONS["after_parsing"] == FIRST["after_parsing"]


def test_words_come_to_what_the_real_parser_makes_of_them():
    assert 3 < sum(parse["values"] is None for parse in PARSES) < 20
    for parse in PARSES:
        reading = Reading()
        found = OwnFlags(uses_in(parse["words"]), reading).values
        if parse["values"] is None:
            assert reading.findings[0].code in ("SLM001", "SLM017"), parse
            continue
        real = FIRST["values"] | parse["values"] | {"lora_rank": None, "lora_dropout": None}
        assert found == {name: real[name] for name in table.READ.values()}, parse
        assert reading.findings == []


def test_each_flag_that_the_reader_names_exists():
    named = {"--train-backend", "--debug-rollout-only", "--custom-model-provider-path"}
    real = SECTIONS["flags"].keys() | SECTIONS["sglang_flags"].keys()
    assert (table.READ.keys() | named) - real == {"--lora-rank", "--lora-dropout"}
    no_flags = SlimeView.__annotations__.keys() - table.READ.values()
    assert no_flags == {"checkpoint", "program", "plugin"}
    assert table.OF_FORKS.keys().isdisjoint(SECTIONS["flags"])


def test_the_view_has_the_types_of_the_table():
    for flag, name in table.READ.items():
        declared = table.declared()[flag]
        kind = {"int": int, "other": int, "float": float, "text": str, None: bool}[declared.kind]
        if declared.nargs:
            kind = list[kind]
        if declared.default is None:
            kind = kind | None
        assert typing.get_type_hints(SlimeView)[name] == kind, name


def test_no_flag_of_slime_is_taken_for_a_slip():
    reading = Reading()
    report_unknown_flags(uses_in(table.declared()), MEGATRON, reading)
    assert reading.findings == []
    assert all(is_passed_over(flag, "0.16") for flag in table.declared())
