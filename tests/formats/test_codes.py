import re
from pathlib import Path

from moeconf.rules import all_rules

ROOT = Path(__file__).parents[2]


def codes_in(*folders):
    text = "".join(path.read_text() for folder in folders for path in (ROOT / folder).rglob("*.py"))
    return set(re.findall(r'"([A-Z]{3}[0-9]{3})"', text))


def test_every_rule_that_a_reader_sets_aside_exists():
    assert (
        codes_in("moeconf/readers", "moeconf/trainers", "moeconf/rules/command_line")
        <= all_rules().keys()
    )


def test_every_finding_of_the_readers_is_expected_by_some_test():
    prefixes = ("FIL", "HFC", "LLF", "BRG", "ARG00")
    declared = {code for code in all_rules() if code.startswith(prefixes)}
    unexpected = {"ARG008"}  # it has an example
    assert declared - codes_in("tests/formats", "tests/cli") <= unexpected
