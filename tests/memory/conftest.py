import pytest
import yaml

from moeconf import rules, trainers

TOY = {"depth": 8, "width": 4096, "heads": 32, "cards": 8, "samples": 8}
TOY |= {"prompt": 1024, "answer": 3072, "budget": 8192, "chunk": 0, "park": 0, "share": 50}


@pytest.fixture
def job(monkeypatch, tmp_path):
    """An RL job of the toy trainer's."""
    monkeypatch.setattr(trainers, "_packages", list(trainers._packages))
    trainers.register("tests.trainers.toy")
    path = tmp_path / "job.yaml"
    path.write_text(yaml.safe_dump({"toy": TOY}))
    yield path
    del rules.TRAINERS["toy"]
    rules.all_rules.cache_clear()
    rules.trainers_codes.cache_clear()
