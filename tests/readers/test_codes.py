"""Rules without a check have no example that runs, so some other test must expect each."""

import re
from pathlib import Path

from moeconf.rules import all_rules

ROOT = Path(__file__).parents[2]


def codes_in(folder):
    paths = [path for path in (ROOT / folder).rglob("*.py") if path != Path(__file__)]
    text = "".join(path.read_text() for path in paths)
    return set(re.findall(r"(?<!noqa: )\b[A-Z]{3}\d{3}\b", text))


def test_every_code_that_the_readers_and_rules_name_exists():
    named = set().union(*(codes_in(f"moeconf/{part}") for part in ("readers", "trainers", "rules")))
    assert named <= all_rules().keys()


def test_every_finding_that_a_reader_makes_is_expected_by_some_test():
    unexampled = {code for code, rule in all_rules().items() if not (rule.check or rule.bad)}
    assert len(unexampled) > 20
    assert unexampled - codes_in("tests") == set()
