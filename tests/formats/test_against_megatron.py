"""The command-line reader against Megatron's real parser, `validate_args` and config builder."""

import dataclasses
import random
import shlex

import pytest

from moeconf.rules.command_line import CHECKS
from moeconf.rules.command_line.declare import EXAMPLE_FLAGS
from scripts import generate_flag_table
from tests.formats.mutations import disagreement, random_flag, random_target
from tests.formats.oracle import TARGET, ask_megatron

pytestmark = pytest.mark.usefixtures("megatron")


def test_the_flag_table_is_current():
    table = generate_flag_table.render(generate_flag_table.build_table())
    assert generate_flag_table.TABLE.read_text() == table


def test_megatron_takes_the_base_of_the_examples():
    assert not isinstance(ask_megatron(EXAMPLE_FLAGS.split()), BaseException)


@pytest.mark.parametrize("check", [c for c in CHECKS if c.bad], ids=lambda c: c.rule.code)
def test_megatron_refuses_the_example_of_each_error_and_no_warning(check):
    env = dataclasses.replace(TARGET, **check.env)
    env = dataclasses.replace(env, versions=TARGET.versions | env.versions)
    verdict = ask_megatron(shlex.split(f"{EXAMPLE_FLAGS} {check.bad}"), env)
    assert isinstance(verdict, BaseException) == (check.rule.severity == "error")


def test_mutated_command_lines_get_megatrons_verdict_and_values(tmp_path):
    rng = random.Random(0)
    for _ in range(200):
        words = EXAMPLE_FLAGS.split() + rng.choice(
            [[], ["--num-experts", "8", "--swiglu", "--bf16"]]
        )
        words += random_flag(rng) + random_flag(rng)
        assert disagreement(words, random_target(rng), tmp_path / "flags") is None, words
