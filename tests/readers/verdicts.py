"""What each real release made of some command lines, in verdicts/RELEASE.jsonl.

A line is a `Case`, and then null for a refusal or else the config's values. The first line of each
base holds all of them, and the others only those that differ from it.
`python -m scripts.compare_command_lines --record` writes the files.
"""

import json
from pathlib import Path

from tests.readers.mutations import Case

FOLDER = Path(__file__).parent / "verdicts"


def write(minor, answers):
    """`answers` are pairs of a case and Megatron's answer."""
    lines, first = [], {}
    for case, answer in answers:
        changed = None
        if not isinstance(answer, str):
            base = first.setdefault(case.base, answer)
            changed = answer
            if answer is not base:
                changed = {k: v for k, v in answer.items() if base.get(k, ...) != v}
        lines.append(json.dumps([*case, changed], separators=(",", ":")) + "\n")
    (FOLDER / f"{minor}.jsonl").write_text("".join(lines))


def read(minor):
    first = {}
    for line in (FOLDER / f"{minor}.jsonl").read_text().splitlines():
        *case, changed = json.loads(line)
        answer = "refused" if changed is None else first.setdefault(case[0], changed) | changed
        yield Case(*case), answer
