"""The devices' rates and the step time, against what others have published."""

from pathlib import Path

import pytest

from moeconf.planning.hardware import SHEETS
from scripts.compare_throughput import cells_of, comparable_rows, estimated

PAGE = (Path(__file__).parents[2] / "docs/evidence.md").read_text("utf-8")


def test_the_table_of_throughputs_is_current():
    lines = [f"| {' | '.join(cells_of(row))} |" for row in comparable_rows()]
    assert len(lines) == 24
    assert [line for line in lines if line not in PAGE] == []


def test_estimates_are_near_the_published_throughputs():
    best = [row for row in comparable_rows() if row["kind"] == "best"]
    errors = sorted(abs(estimated(row)[1] / row["tflops_per_gpu"] - 1) for row in best)
    assert len(errors) == 19
    assert errors[16] < 0.3
    assert errors[-1] < 0.5


@pytest.mark.parametrize("name", SHEETS)
def test_a_devices_rates_are_in_proportion(name):
    """Each range spans less than a factor of ten, so it catches a misplaced decimal point."""
    sheet = SHEETS[name]
    # The H20 is a Hopper with most of its arithmetic switched off.
    least, most = (30, 50) if name in ("h20", "h20-3e") else (70, 450)
    assert least < sheet.tflops / sheet.memory_tb_s < most
    assert sheet.network_link_gb_s < sheet.node_link_gb_s < 1000 * sheet.memory_tb_s
