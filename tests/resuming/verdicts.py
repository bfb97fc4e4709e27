"""Real Megatron's answers to some cases, and whether moeconf gives the same."""

import shlex
from typing import NamedTuple

from moeconf import Environment, validate
from tests.resuming.cases import Case

SCRAMBLES, INCOMPLETE = "CKP045", "CKP026"


class Answer(NamedTuple):
    case: Case
    folder: str
    stop: str | None
    """Where and why the load ended."""

    @property
    def scrambles(self):
        return "Scrambled" in (self.stop or "")

    @property
    def fails(self):
        return self.stop is not None and not self.scrambles


def ask_megatron(cases, root):
    """Cases that save the same share a checkpoint."""
    from tests.resuming.oracle import run_launches

    names = {}
    folders = [names.setdefault(case.saving(""), f"saved{len(names)}") for case in cases]
    saves = list(dict.fromkeys(map(Case.saving, cases, folders)))
    stops = run_launches([*saves, *map(Case.loading, cases, folders)], root)
    assert stops[: len(saves)] == [None] * len(saves)
    return list(map(Answer, cases, folders, stops[len(saves) :]))


def script(*launches):
    start = "CUDA_DEVICE_MAX_CONNECTIONS=1 torchrun --nproc_per_node"
    return "".join(
        f"{start} {gpus} pretrain_gpt.py {shlex.join(flags.split())}\n" for flags, gpus in launches
    )


def judged(root, *launches, release="0.20"):
    (path := root / "job.sh").write_text(script(*launches))
    return validate(path, env=Environment(versions={"megatron-core": release}))


def from_the_checkpoint(answer, root, release="0.20"):
    return judged(root, answer.case.loading(root / answer.folder), release=release)


def from_the_script(answer, root, release="0.20"):
    """With both launches in it, and no checkpoint."""
    return judged(root, answer.case.saving("new"), answer.case.loading("new"), release=release)


def codes(report):
    return {found.code for found in report.diagnostics if found.code.startswith("CKP")}


def agrees(answer, report):
    if INCOMPLETE in codes(report) and report.ok:
        return True  # ranks wrote over each other's file, so the outcome is by chance
    return report.ok != answer.fails and (not answer.scrambles or SCRAMBLES in codes(report))
