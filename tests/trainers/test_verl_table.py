"""verl's table beside verl's own wheel, and what the reader takes from it."""

import sys
from pathlib import Path

from moeconf.trainers.common.tables import load_releases, load_table
from moeconf.trainers.verl import roles
from moeconf.trainers.verl.configs import CONFIG_NAMES
from moeconf.trainers.verl.view import VerlView
from scripts import real_hydra
from scripts.trainer_tables.__main__ import main
from tests.prerequisites import missing

PACKAGE = "moeconf.trainers.verl"
WHEEL = Path(sys.prefix, "verl")


def test_the_newest_release_is_as_recorded():
    if not (WHEEL.is_dir() and real_hydra.is_installed()):
        missing("verl's wheel is not installed: run `make .venv/with-hydra .venv/with-verl`")
    assert list(WHEEL.glob(f"verl-{next(iter(load_releases(PACKAGE)))}.dist-info"))
    assert main(["verl", str(WHEEL), "--check"]) == 0


def test_each_release_has_its_own_keys():
    releases = load_releases(PACKAGE)
    assert {version[:3] for version in releases} == {"0.5", "0.6", "0.7", "0.8", "0.9"}
    assert "actor_rollout_ref.actor.megatron.use_megatron_fsdp" in releases["0.9.1"]["ppo"]
    assert "actor_rollout_ref.actor.megatron.use_megatron_fsdp" not in releases["0.5.0"]["ppo"]
    assert "sft" not in releases["0.5.0"]


def test_the_reader_knows_each_config_by_name():
    assert load_table(PACKAGE).sections.keys() - {"ppo", "sft", "classes"} <= CONFIG_NAMES


def test_the_keys_that_the_reader_names_are_verls():
    sections = load_table(PACKAGE).sections
    for role in (roles.ACTOR, roles.REF, roles.CRITIC, roles.SFT):
        rows = sections["sft" if role is roles.SFT else "ppo"]
        view = VerlView({"role": role})
        keys = [role.dynamic, role.micro_batch, role.tokens, role.batch, role.prompts]
        keys += [role.key(size) for size in roles.GRID]
        keys += [view.key(name) for name in ("use_mbridge", "vanilla_mbridge", "mtp")]
        assert set(filter(None, keys)) <= rows.keys()
