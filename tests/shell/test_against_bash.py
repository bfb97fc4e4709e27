"""Seeded scripts give the same words as real bash. SHELL_SEEDS=5000 tries more of them."""

import os
import shutil
import subprocess

from tests.prerequisites import missing
from tests.shell.generate import script
from tests.shell.helpers import started

SEEDS = range(int(os.environ.get("SHELL_SEEDS", 150)))
ARGUMENTS = ("one", "two words")
PRELUDE = """set -f; train() { for word; do printf '%s\\1' "$word"; done; printf '\\2'; }\n"""


def bash_words(text):
    command = [shutil.which("bash"), "-c", PRELUDE + text, "job.sh", *ARGUMENTS]
    env = {"PATH": "", "LC_ALL": "C.UTF-8"}
    output = subprocess.run(command, capture_output=True, env=env, check=True).stdout.decode()
    return [call.split("\1")[:-1] for call in output.split("\2")[:-1]]


def test_the_words_are_those_of_bash():
    if not shutil.which("bash") or subprocess.call(["bash", "-c", "((BASH_VERSINFO >= 5))"]):
        missing("needs bash 5")
    for seed in SEEDS:
        text = script(seed)
        ours = [[w.unknown or w.text for w in c.words] for c in started(text, *ARGUMENTS)]
        assert ours == bash_words(text), f"seed {seed}:\n{text}"
