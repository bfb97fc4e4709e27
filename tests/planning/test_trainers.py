"""The search runs a trainer's own rules."""

import pytest

from moeconf import ConfigError, Environment, plan
from moeconf.checking import Checked
from moeconf.planning.job import PlannedJob
from moeconf.planning.layouts import SIZE_FIELDS
from tests.readers.helpers import QWEN3_MOE, write
from tests.trainers.test_nemo_rl import BASE
from tests.trainers.verl_jobs import GRPO, ROLLOUT


@pytest.fixture
def reports(monkeypatch):
    """The full checks that the planner asks for, which are slow since they search for fixes."""
    made, again = [], Checked.again

    def noted(*arguments):
        checked = again(*arguments)
        made.append(checked.report)
        return checked

    monkeypatch.setattr(Checked, "again", noted)
    return made


def test_a_layout_that_the_trainer_refuses_is_rejected_in_the_search(tmp_path, reports):
    path = write(tmp_path, BASE)
    found = plan(path, Environment(16, "h100"), model=QWEN3_MOE, top=20)
    assert len(found["layouts"]) == 20
    assert found["rejected"]["NRL013 virtual-stages"] > 0
    assert reports
    assert "NRL013" not in {error.code for report in reports for error in report.errors}


@pytest.mark.parametrize(
    ("word", "code"),
    [
        (f"{ROLLOUT}.expert_parallel_size=4", "VRL015"),
        (f"{ROLLOUT}.tensor_model_parallel_size=32", "ROL501"),
    ],
)
def test_an_error_that_no_layout_clears_ends_the_search_at_once(tmp_path, word, code):
    path = write(tmp_path, " ".join([*GRPO, word]), "run.sh")
    with pytest.raises(ConfigError) as raised:
        plan(path, Environment(device="h100"))
    found = raised.value.diagnostics[0]
    assert (found.code, found.location.line) == (code, 1)


def test_a_host_that_holds_no_layout_is_found_out_soon(tmp_path, monkeypatch):
    previews, previewed = [], PlannedJob.previewed
    monkeypatch.setattr(PlannedJob, "previewed", lambda *a: previews.append(a) or previewed(*a))
    path = write(tmp_path, " ".join(GRPO), "run.sh")
    found = plan(path, Environment(8, "h100", host_memory=128), keep=SIZE_FIELDS)
    assert (found["layouts"], found["smallest_gpus"] > 8) == ([], True)
    assert "of host memory" in found["obstacle"]
    assert len(previews) < 200
