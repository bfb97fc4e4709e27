"""Logs of any size and in any state."""

import random
import tracemalloc

import pytest

from moeconf.checking import check
from moeconf.syntax.loader import Loader
from tests.logs.helpers import GRID, NO_MEMORY, TORCHRUN, checked, steps, table, traceback
from tests.logs.test_trainers import nemo_rl, printed
from tests.readers.helpers import FILES, MOE, codes, write

FAILED = "\n".join(table(num_experts=6) + traceback(GRID)) + "\n"


def lines_of(report):
    return [found.location.line for found in report.errors]


@pytest.mark.parametrize("name", ["job.log", "output"])
def test_findings_keep_their_lines_in_a_large_log(name, tmp_path):
    short = checked(tmp_path, FAILED.encode()).report
    noise = "\n".join(steps(1000)).encode() + b"\n\xff\xfe\x80\n"
    path = write(tmp_path, noise * 120 + b"\0" * 2**22 + b"\n" + FAILED.encode(), name)
    tracemalloc.start()
    report = check(path).report
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert lines_of(report) == [line + 120 * 1001 + 1 for line in lines_of(short)]
    assert peak < path.stat().st_size / 2


@pytest.mark.parametrize(
    "saved",
    [
        FAILED.replace("\n", "\r\n").encode("utf-8-sig"),
        FAILED.encode("utf-16"),
        b"\r 1%| | 1/100" * 100_000 + b"\r" + FAILED.encode(),
    ],
    ids=["windows", "powershell", "progress bar"],
)
def test_ways_to_save_a_log(saved, tmp_path):
    clean = checked(tmp_path, FAILED.encode()).report
    assert checked(tmp_path, saved).report.diagnostics == clean.diagnostics


@pytest.mark.parametrize("piece", ["'\\", "<", "[", "a.", 'File "', "(pid=1", "x"])
def test_a_huge_line_hides_no_failure(piece, tmp_path):
    line = "{'a': " + piece * (300_000 // len(piece)) + NO_MEMORY
    report = checked(tmp_path, [*table(), "Final config:", line]).report
    assert codes(report.errors) == ["LOG002"]


def test_text_that_is_not_saved():
    report = check("job.log", loader=Loader({"job.log": FAILED})).report
    assert codes(report.errors) == ["LOG001", "PAR502", "MOE503"]


@pytest.mark.parametrize(
    "text",
    [
        MOE + f"# {NO_MEMORY}\n" + "".join(f"# {line}\n" for line in traceback(GRID)),
        MOE + "bf16: true  # fp16 gave a Segmentation fault\n",
        (FILES / "bridge/dump.yaml").read_text(),
    ],
    ids=["traceback", "remark", "bridge"],
)
def test_a_config_with_a_logs_words_is_a_config(text, tmp_path):
    result = checked(tmp_path, text.encode(), "pasted")
    assert (result.failure, result.jobs[0].has_text) == ((), True)


@pytest.mark.parametrize("seed", range(12))
def test_damage_gives_no_traceback(seed, tmp_path):
    chance = random.Random(seed)
    jobs = [
        table(),
        ["Final config:", *printed(nemo_rl())],
        (FILES / "bridge/dump.yaml").read_text().splitlines(),
    ]
    lines = jobs[seed % 3] + traceback(NO_MEMORY) + TORCHRUN
    data = bytearray("\n".join(lines).encode())
    for _ in range(chance.choice([1, 3, 60])):
        at, other = chance.randrange(len(data)), chance.randrange(len(data))
        stray = chance.choice([b"", b"\n", chance.randbytes(3), data[other : other + 80]])
        data[at : at + chance.randrange(40)] = stray
    assert not checked(tmp_path, bytes(data)).report.ok
