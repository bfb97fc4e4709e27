"""Scripts give the words that real bash gives, or unknown ones. SHELL_SEEDS=5000 tries more."""

import functools
import os
import re
import shutil
import subprocess

import pytest

from tests.prerequisites import missing
from tests.shell.constructs import FILES, FOLLOWED, NOT_FOLLOWED
from tests.shell.generate import START, script, with_names
from tests.shell.helpers import started

SEEDS = int(os.environ.get("SHELL_SEEDS", 40))
ARGUMENTS = ("one", "two words")
PRELUDE = """exec 9>&1
train() { for word; do printf '%s\\1' "$word"; done >&9; printf '\\2' >&9; unset word; }
says() { echo "$*"; }
fails() { return "$1"; }
"""
SHOW = 'train "$S1" "$S2" "$S3" "$S4" "$N1" "$N2" "$N3" "${A1[@]}"\n'


@functools.cache
def has_bash_and_gnu_tools():
    test = "((BASH_VERSINFO >= 5)) && sed --version && command -v perl awk xargs"
    return (
        shutil.which("bash")
        and not subprocess.run(["bash", "-c", test], capture_output=True).returncode
    )


@pytest.fixture
def both(tmp_path, monkeypatch):
    """Gives the calls of `train` in a script: moeconf's commands, and bash's words."""
    if not has_bash_and_gnu_tools():
        missing("needs bash 5 and GNU's tools")

    def run(text):
        folder = tmp_path / str(len(os.listdir(tmp_path)))
        folder.mkdir()
        for name, contents in FILES.items():
            (folder / name).write_text(contents)
        monkeypatch.chdir(folder)
        text = f"set -f; START=$PWD\n{text}"
        ours = [command for command in started(text, *ARGUMENTS) if command.program == "train"]
        bc = "" if shutil.which("bc") else "bc() { echo $(( $(cat) )); }\n"
        command = ["bash", "-c", PRELUDE + bc + text, "job.sh", *ARGUMENTS]
        env = {"PATH": os.environ["PATH"], "LC_ALL": "C.UTF-8"}
        done = subprocess.run(command, capture_output=True, env=env, stdin=subprocess.DEVNULL)
        return ours, [call.split("\1")[:-1] for call in done.stdout.decode().split("\2")[:-1]]

    return run


def texts(commands):
    return [[word.unknown or word.text for word in command.words] for command in commands]


def allows(command, words):
    """An unknown word may be any words, since bash may split it."""
    known = ("(?:[^\1]*\1)*" if w.unknown else re.escape(w.text) + "\1" for w in command.words)
    pattern = re.sub(r"(\(\?:\[\^\x01\]\*\x01\)\*)+", r"\1", "".join(known))
    return re.fullmatch(pattern, "".join(word + "\1" for word in words)) is not None


def assert_never_wrong(ours, real, text):
    for words in real:
        assert any(allows(command, words) for command in ours), f"{words} in:\n{text}"
    assert allows(ours[-1], real[-1]), f"{texts(ours[-1:])} for {real[-1:]} in:\n{text}"


def alone(statement):
    return f"{START}{with_names(statement, 'S1', 'N1', 'A1')}\n{SHOW}"


@pytest.mark.parametrize("statement", FOLLOWED)
def test_what_is_followed_is_exact(both, statement):
    ours, real = both(alone(statement))
    assert texts(ours) == real


@pytest.mark.parametrize("statement", NOT_FOLLOWED)
def test_what_is_not_followed_is_never_wrong(both, statement):
    assert_never_wrong(*both(text := alone(statement)), text)


def test_seeded_scripts_are_exact(both):
    for seed in range(SEEDS):
        ours, real = both(text := script(seed))
        assert texts(ours) == real, f"seed {seed}:\n{text}"


def test_seeded_scripts_that_mix_in_what_is_not_followed_are_never_wrong(both):
    words = []
    for seed in range(SEEDS):
        ours, real = both(text := script(seed, FOLLOWED + NOT_FOLLOWED))
        assert_never_wrong(ours, real, f"seed {seed}:\n{text}")
        words += ours[-1].words
    assert 0.4 < sum(not word.unknown for word in words) / len(words) < 0.95
