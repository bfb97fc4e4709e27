"""The generated references, and `moeconf rule`."""

import importlib
import pkgutil
import re
import subprocess
import sys

import pytest

import moeconf.rules
from moeconf.cli import main
from moeconf.rules import RULES
from scripts.generate_reference import DOCS, pages


def test_the_generated_pages_are_current():
    stale = [path.name for path, text in pages().items() if path.read_text("utf-8") != text]
    assert not stale, "run: python -m scripts.generate_reference"


@pytest.mark.parametrize("page", ["configs.md", "megatron-differences.md"])
def test_the_written_pages_cite_real_rules(page):
    cited = set(re.findall(r"\b[A-Z]{3}[0-9]{3}\b", (DOCS / page).read_text("utf-8")))
    assert cited
    assert cited <= RULES.keys()


def test_importing_the_registry_registers_every_rule():
    program = "from moeconf.rules import RULES; print(*RULES)"
    listed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    for module in pkgutil.walk_packages(moeconf.rules.__path__, "moeconf.rules."):
        importlib.import_module(module.name)
    assert set(listed.stdout.split()) == RULES.keys()


def test_rule_lists_every_rule_or_those_of_a_topic(capsys):
    assert main(["rule"]) == 0
    assert [line[:6] for line in capsys.readouterr().out.splitlines()] == sorted(RULES)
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
