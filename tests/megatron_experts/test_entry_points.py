"""The lines by which each trainer registers the fused experts."""

import importlib
import logging
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import moeconf_kernels
from tests.megatron_experts.layers import (
    build,
    is_fused,
    megatron_config,
    one_rank,
    registration_undone,
    step,
)

pytestmark = pytest.mark.triton
ENABLE = "moeconf_kernels.megatron.enable"
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module", autouse=True)
def _one_rank(megatron, tmp_path_factory):
    with one_rank(tmp_path_factory.mktemp("world")):
        yield


@pytest.fixture(autouse=True)
def _as_in_a_new_process(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    with registration_undone():
        yield
    for name in ENABLE, "enable":
        sys.modules.pop(name, None)


def new_layer_is_fused():
    layer = build(megatron_config(), fused=False)
    step(layer, tokens=2)
    return is_fused(layer)


def by_name(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def import_file():
    folder = str(ROOT / "moeconf_kernels" / "megatron")
    sys.path.insert(0, folder)
    importlib.import_module("enable")
    assert folder not in sys.path


LINES = {
    "a module, as in verl": lambda: importlib.import_module(ENABLE),
    "a function of args, as in slime": lambda: by_name("moeconf_kernels.register_megatron")(None),
    "a file, as in ms-swift": import_file,
    "Ray's setup hook, as in NeMo-RL": lambda: by_name(f"{ENABLE}.register_on_import")(),
}


@pytest.mark.parametrize("line", LINES)
def test_a_trainer_can_load(line):
    assert not new_layer_is_fused()
    LINES[line]()
    assert new_layer_is_fused()


WORKER = f"""
import importlib.util, sys, tempfile
import {ENABLE}
assert "megatron" not in sys.modules
assert importlib.util.find_spec("megatron.core")  # a trainer that only looks
from tests.megatron_experts.layers import *
with tempfile.TemporaryDirectory() as folder, one_rank(folder):
    for _ in range(2):
        step(build(megatron_config(), fused=False), tokens=2)
"""


def test_the_module_waits_for_megatron_and_one_line_shows_that_it_took_effect():
    done = subprocess.run([sys.executable, "-c", WORKER], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("moeconf: the experts run on the fused kernels") == 1


def test_a_layer_that_falls_back_logs_nothing(caplog):
    from moeconf_kernels.megatron.notices import log_first_fused_layer

    log_first_fused_layer.cache_clear()
    with caplog.at_level(logging.DEBUG, "moeconf"):
        step(build(megatron_config(activation_func_fp8_input_store=True), fused=True), tokens=2)
    assert "fused kernels" not in caplog.text


@pytest.mark.parametrize("version", ["0.15.3", "0.22.0rc0"])
def test_another_release_is_refused_by_name(megatron, monkeypatch, version):
    monkeypatch.setattr(megatron, "__version__", version)
    with pytest.raises(ImportError, match=f"0.16 to 0.21, but {version} is installed"):
        moeconf_kernels.register_megatron()


def test_the_launcher_runs_a_script_as_python_would(tmp_path, monkeypatch, capsys):
    (script := tmp_path / "pretrain.py").write_text(
        "import sys\nprint(__name__, sys.path[0], *sys.argv)"
    )
    monkeypatch.setattr(sys, "argv", ["launcher", str(script), "--help", "--", "x"])
    runpy.run_module("moeconf_kernels.megatron", run_name="__main__")
    assert capsys.readouterr().out == f"__main__ {tmp_path} {script} --help -- x\n"
    assert new_layer_is_fused()
