"""Damaged and runaway scripts get a finding. SHELL_SEEDS=5000 damages more of them."""

import contextlib
import os
import random

import pytest

from moeconf.syntax.limits import Refusal
from moeconf.syntax.shell import steps
from tests.readers.helpers import check, only_error, write
from tests.shell.generate import script
from tests.shell.helpers import started

SEEDS = range(int(os.environ.get("SHELL_SEEDS", 150)))
DEBRIS = [*"\"'`\\$(){}[]<>|&;#=!*~\n \xa0²", "$(", "${", "$((", "<<E\n", "[[ ", "$U", "$(u)", "=("]
DEBRIS += [
    "\nif u; then\n",
    "\nfi\n",
    "\ndone\n",
    " do ",
    "\nfor ",
    "\ncase ",
    "\nexit\n",
    "\neval ",
]
DEBRIS += ["\nsource ", "\nbash -c ", "\nsrun ", "\nread ", "\ngetopts ", "\ncd ", "\nunset "]


def damaged(seed):
    choices, text = random.Random(seed), script(seed)
    for _ in range(choices.randint(1, 3)):
        at = choices.randrange(len(text))
        text = text[:at] + choices.choice(["", *DEBRIS]) + text[at + choices.choice([0, 0, 1, 9]) :]
    # Every other script loses its first values, so that most of what it does is unknown.
    return text.split("\n", 3 * (seed % 2))[-1]


def test_a_damaged_script_is_read_or_refused(monkeypatch):
    monkeypatch.setattr(steps, "MAX_STEPS", 5000)
    read = 0
    for seed in SEEDS:
        with contextlib.suppress(Refusal):
            read += bool(started(damaged(seed)))
    assert len(SEEDS) / 10 < read < len(SEEDS)


@pytest.mark.parametrize(
    "text",
    [
        "i=0; while ((++i)); do :; done",
        "x=ab; for i in {1..40}; do x=$x$x; done",
        "a=(x); for i in {1..40}; do a+=(${a[@]}); done",
        "f() { f; f; }; f",
        "x='eval $x'; eval $x",
        "x=x; echo $((x))",
        "echo {1..999999999999}",
        "echo " + "{a,b}" * 40,
        "echo $(seq 999999999999)",
        "echo " + "$(" * 5000,
        "source train.sh",
    ],
    ids=lambda text: text[:30],
)
def test_a_runaway_script_is_refused(tmp_path, monkeypatch, text):
    monkeypatch.setattr(steps, "MAX_STEPS", 5000)
    assert only_error(check(tmp_path, text, "train.sh")).code == "FIL004"


@pytest.mark.parametrize(("count", "code"), [(32, "FIL007"), (33, "FIL004")])
def test_the_number_of_included_files(tmp_path, count, code):
    lines = [f"source {write(tmp_path, 'A=1', f'{number}.sh')}" for number in range(count)]
    assert only_error(check(tmp_path, "\n".join(lines), "train.sh")).code == code


@pytest.mark.parametrize("fault", ['echo "open', "if true; then", "A=(b", "done", "echo ${A"])
def test_bad_syntax_has_its_line(tmp_path, fault):
    found = only_error(check(tmp_path, f"A=1\n{fault}\n", "train.sh"))
    assert (found.code, found.location.line) == ("FIL002", 2)
