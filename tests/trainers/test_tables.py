"""The script that writes the trainers' tables, on a trainer whose source is one JSON file."""

import json
import sys
import types

import pytest

from moeconf.trainers.common.tables import read_releases, read_table
from scripts.trainer_tables import __main__ as script
from scripts.trainer_tables import storage

SOURCES = {
    "abc1234": {"options": {"depth": 1, "width": 8}, "choices": {"mode": ["a", "b"]}},
    "0.10.0": {"options": {"depth": True, "heads": 2}, "choices": {"mode": ["a"]}},
    "0.9.0": {"options": {"depth": 1}, "old": {"size": None}},
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    (tmp_path / "toy").mkdir()
    generator = types.SimpleNamespace(
        extract=lambda path: json.loads((path / "source.json").read_text())
    )
    monkeypatch.setitem(sys.modules, "scripts.trainer_tables.toy", generator)
    monkeypatch.setattr(script, "PACKAGES", tmp_path)
    monkeypatch.setattr(storage, "DIGESTS", tmp_path)
    monkeypatch.setattr(script, "trainer_names", lambda: ["toy"])

    def run(version, *flags, sections=None):
        (tmp_path / "source.json").write_text(json.dumps(sections or SOURCES[version]))
        return script.main(["toy", str(tmp_path), "--version", version, *flags])

    run("abc1234")
    return run


def test_releases_outlive_a_change_of_the_followed_version(run, tmp_path):
    run("0.9.0", "--release")
    run("0.10.0", "--release")
    run("def5678", sections={"options": {"other": 0}})
    assert read_table(tmp_path / "toy") == ("def5678", {"options": {"other": 0}})
    releases = read_releases(tmp_path / "toy")
    assert list(releases.items()) == [(name, SOURCES[name]) for name in ("0.10.0", "0.9.0")]


def test_diff_prints_what_a_release_changed(run, capsys):
    capsys.readouterr()
    assert run("0.10.0", "--diff") == 0
    assert capsys.readouterr().out.splitlines() == [
        "- options: width",
        '~ choices: mode: ["a", "b"] -> ["a"]',
        "~ options: depth: 1 -> true",
        "+ options: heads: 2",
        "4 rows differ from abc1234 to 0.10.0",
    ]


def test_check_compares_a_version_with_its_own_record(run):
    run("0.9.0", "--release")
    assert run("abc1234", "--check") == run("0.9.0", "--check") == 0
    assert run("0.9.0", "--check", sections=SOURCES["abc1234"]) == 1
    assert run("0.10.0", "--check") == 1


def test_the_digest_tells_a_changed_row(run, tmp_path):
    folder, recorded = tmp_path / "toy", (tmp_path / "toy.txt").read_text()
    assert storage.digest_of(folder) == recorded
    table = folder / "table.json"
    table.write_text(table.read_text().replace('"width": 8', '"width": 80'))
    assert storage.digest_of(folder) != recorded


@pytest.mark.parametrize("trainer", script.trainer_names())
def test_a_table_is_what_its_trainer_said(trainer):
    recorded = (storage.DIGESTS / f"{trainer}.txt").read_text()
    assert storage.digest_of(script.PACKAGES / trainer) == recorded, (
        "a table was edited by hand: write it with `python -m scripts.trainer_tables`"
    )
