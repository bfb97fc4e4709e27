"""The generated references, and `moeconf rule`."""

import pkgutil
import re

import pytest

import moeconf.rules
from moeconf.cli import main
from moeconf.config.declare import declarations
from moeconf.rules import all_rules
from moeconf.rules.declare import Rule
from scripts.generate_reference import DOCS, pages


def test_the_generated_pages_are_current():
    stale = [path.name for path, text in pages().items() if path.read_text("utf-8") != text]
    assert not stale, "run: python -m scripts.generate_reference"


@pytest.mark.parametrize("page", ["configs.md", "megatron-differences.md"])
def test_the_written_pages_cite_real_rules(page):
    cited = set(re.findall(r"\b[A-Z]{3}[0-9]{3}\b", (DOCS / page).read_text("utf-8")))
    assert cited
    assert cited <= all_rules().keys()


def test_the_registry_lists_every_rule_once():
    modules = (module.name for module in pkgutil.walk_packages(moeconf.__path__, "moeconf."))
    names = " ".join(name.removeprefix("moeconf.") for name in modules if ".rules" in name)
    # A rule that one module imported from another would come twice, and out of its turn.
    assert sorted(rule.code for rule in declarations(Rule, "moeconf", names)) == sorted(all_rules())


def test_rule_lists_every_rule_or_those_of_a_topic(capsys):
    assert main(["rule"]) == 0
    assert [line[:6] for line in capsys.readouterr().out.splitlines()] == sorted(all_rules())
    assert main(["rule", "rtr"]) == 0
    assert {line[:3] for line in capsys.readouterr().out.splitlines()} == {"RTR"}


@pytest.mark.parametrize("spelling", ["RTR001", "rtr001", "top1-needs-pre-softmax"])
def test_rule_explains_one(capsys, spelling):
    assert main(["rule", spelling]) == 0
    text = capsys.readouterr().out
    assert "no gradient" in " ".join(text.split())
    assert "+ moe_router_pre_softmax: true" in text


def test_an_unknown_code_is_wrong_usage_with_a_guess(capsys):
    with pytest.raises(SystemExit) as stopped:
        main(["rule", "RTR0001"])
    assert stopped.value.code == 2
    assert "did you mean RTR001" in capsys.readouterr().err
