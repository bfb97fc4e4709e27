"""A trainer is one folder, and one line that registers it."""

import pytest

from moeconf import rules, trainers, validate
from moeconf.cli import main

SETTINGS = {"depth": 4, "width": 256, "heads": 4, "cards": 8, "samples": 8}
FORMS = {
    "job.yaml": ("toy:\n", "  {}: {}\n"),
    "job.sh": ("nohup toy fit", " \\\n  {}={}"),
    "pasted.txt": ("toy fit", " \\\n  {}={}"),
}


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(trainers, "_packages", list(trainers._packages))
    trainers.register("tests.trainers.toy")
    yield
    del rules.TRAINERS["toy"]
    rules.all_rules.cache_clear()


@pytest.fixture(params=FORMS)
def write(request, tmp_path):
    def write(settings):
        head, line = FORMS[request.param]
        path = tmp_path / request.param
        path.write_text(head + "".join(line.format(*setting) for setting in settings.items()))
        return path

    return write


def test_its_job_is_read_whole(write):
    report = validate(write(SETTINGS))
    assert (report.diagnostics, report.complete, report.config.num_layers) == ([], True, 4)


def test_megatrons_rules_point_to_its_keys(write):
    (found,) = validate(write(SETTINGS | {"heads": 3, "width": 2})).errors
    assert "heads: 3" in found.message
    assert found.location.line in (3, 4)


def test_its_own_rule_runs_and_can_be_looked_up_and_ignored(write, capsys):
    path = write(SETTINGS | {"samples": 4})
    assert [(found.code, found.location.line) for found in validate(path).errors] == [("TOY001", 6)]
    assert validate(path, overrides={"ignored_rules": ["TOY001"]}).diagnostics == []
    assert main(["rule", "TOY001"]) == 0
    assert "Each card needs a sample." in capsys.readouterr().out


def test_its_rule_is_skipped_where_a_setting_is_unknown(write):
    assert validate(write({k: v for k, v in SETTINGS.items() if k != "samples"})).diagnostics == []
