"""The command-line reader against Megatron's real parser, `validate_args` and config builder."""

import dataclasses
import random
import shlex
import string

import pytest
import yaml

from moeconf import validate
from moeconf.config.versions import USUAL
from moeconf.flags.stored import stored_tables
from moeconf.rules.command_line.declare import EXAMPLE_FLAGS
from scripts import generate_flag_table
from tests.readers.helpers import FLAG_RULES, files
from tests.readers.mutations import disagreement, judged, random_case
from tests.readers.oracle import TARGET, ask_megatron, differences

pytestmark = pytest.mark.usefixtures("megatron")


def test_the_flag_table_is_current():
    assert (
        stored_tables()[generate_flag_table.imported_release()] == generate_flag_table.build_table()
    )


def test_megatron_takes_the_base_of_the_examples():
    assert not isinstance(ask_megatron(EXAMPLE_FLAGS.split()), str)


@pytest.mark.parametrize(
    "check",
    [rule for rule in FLAG_RULES if USUAL in rule.span and rule.origin != "launch"],
    ids=lambda rule: rule.code,
)
def test_megatron_refuses_the_example_of_each_error_and_no_warning(check):
    env = dataclasses.replace(TARGET, **check.env)
    env = dataclasses.replace(env, versions=TARGET.versions | env.versions)
    verdict = ask_megatron(shlex.split(f"{EXAMPLE_FLAGS} {check.bad}"), env)
    # ARG004 only warns, since its values mostly belong to another release.
    assert isinstance(verdict, str) == (check.severity == "error" or check.code == "ARG004")


def launched(path, variables, edit):
    """The words that a launcher makes of a file's MODEL_ARGS."""
    text = string.Template(path.read_text()).safe_substitute(variables)
    words = []
    for flag, value in (yaml.safe_load(text)["MODEL_ARGS"] | edit).items():
        if value is True or value is None:
            words.append(flag)
        elif value is not False:
            words += [flag, *str(value).removeprefix("[").removesuffix("]").split()]
    return words


@pytest.mark.parametrize(("path", "answer"), files("megatron"))
def test_whole_files_get_megatrons_verdict_and_values(path, answer):
    variables, repair = answer.get("variables", {}), answer.get("repair", {})
    assert isinstance(ask_megatron(launched(path, variables, {})), str) == bool(repair)
    theirs = ask_megatron(launched(path, variables, repair))
    ours = validate(path, env=dataclasses.replace(TARGET, variables=variables), overrides=repair)
    assert differences(theirs, ours.values) == {}


def test_mutated_command_lines_get_megatrons_verdict_and_values(tmp_path):
    rng = random.Random(0)
    for _ in range(200):
        case = random_case(rng, USUAL)
        words, env = case.words(), case.env(USUAL)
        report = judged(words, env, tmp_path / "flags")
        assert disagreement(report, ask_megatron(words, env)) is None, case
