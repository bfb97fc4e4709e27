"""The devices' rates and the step time, against what others have published."""

from pathlib import Path

import pytest

from moeconf.planning.hardware import SHEETS
from moeconf.planning.throughput import ERROR
from scripts.compare_throughput import cells_of, comparable_rows, estimated

PAGE = (Path(__file__).parents[2] / "docs/evidence.md").read_text("utf-8")


def test_the_table_of_throughputs_is_current():
    lines = [f"| {' | '.join(cells_of(row))} |" for row in comparable_rows()]
    assert len(lines) == 24
    assert [line for line in lines if line not in PAGE] == []


def test_the_error_that_a_plan_states_is_the_measured_one():
    best = [row for row in comparable_rows() if row["kind"] == "best"]
    errors = [abs(estimated(row)[1] / row["tflops_per_gpu"] - 1) for row in best]
    within = sum(error <= ERROR.usual for error in errors)
    assert (len(errors), within) == (ERROR.runs, ERROR.runs_within_usual)
    assert round(max(errors), 2) == ERROR.worst
    assert f"Of the {ERROR.runs} best layouts, {within} are within {ERROR.usual:.0%}" in PAGE


@pytest.mark.parametrize("name", SHEETS)
def test_a_devices_rates_are_in_proportion(name):
    """Each range spans less than a factor of ten, so it catches a misplaced decimal point."""
    sheet = SHEETS[name]
    # The H20 is a Hopper with most of its arithmetic switched off.
    least, most = (30, 50) if name in ("h20", "h20-3e") else (70, 450)
    assert least < sheet.tflops / sheet.memory_tb_s < most
    assert sheet.network_link_gb_s < sheet.node_link_gb_s < 1000 * sheet.memory_tb_s
