"""The estimate against measured runs, as docs/evidence.md gives the results."""

from pathlib import Path

import pytest

from scripts import published_memory
from scripts.compare_memory import OWN_RUNS, own_runs, table_row

PAGE = (Path(__file__).parents[2] / "docs/evidence.md").read_text("utf-8")


@pytest.mark.parametrize("label", OWN_RUNS)
def test_measured_peaks(label):
    runs = list(own_runs(label))
    errors = {run.name: run.error for run in runs}
    bound = 0.05 if "Transformer Engine" in label else 0.03
    assert errors == pytest.approx(dict.fromkeys(errors, 0), abs=bound)
    assert table_row(label, runs) in PAGE


def test_published_peaks():
    for name, job, gpus, device, published in published_memory.figures():
        peak = published_memory.memory(job, gpus, device)["peak"]
        assert peak == pytest.approx(published, rel=0.1), name
    assert "\n".join(published_memory.figure_rows()) in PAGE


def test_published_layouts_fit():
    verdicts = [memory["fits"] for _, memory in published_memory.layouts()]
    assert (len(verdicts), verdicts.count(True)) == (25, 24)
