"""What 0.2.0 saved under a sequential spec, with the grouped experts' names and order, opens."""

import runpy
import shutil
import sys

import pytest
import torch

import moeconf_kernels
from tests.megatron_experts import stand_ins
from tests.megatron_experts.layers import (
    build,
    layer_with,
    megatron_config,
    moe_spec,
    one_rank,
    parameters_of,
    registration_undone,
)
from tests.megatron_experts.released.record import BUCKETS, HERE, SIZES
from tests.megatron_experts.training import Run, assert_equal

pytestmark = pytest.mark.triton
SPECS = {
    "sequential": moe_spec,
    "grouped": stand_ins.grouped_spec,
    "FusedExperts": lambda: layer_with(moeconf_kernels.megatron.FusedExperts),
}


@pytest.fixture(scope="module", autouse=True)
def _one_rank(megatron, tmp_path_factory):
    with one_rank(tmp_path_factory.mktemp("world")), stand_ins.imported():
        yield


@pytest.fixture
def stored(device):
    return torch.load(HERE / "states.pt", map_location=device)


def unpacked(name, folder):
    import megatron.core

    if not megatron.core.__version__.startswith(("0.20.", "0.21.")):
        pytest.skip("Megatron 0.20 wrote these, and older releases do not read its format")
    shutil.unpack_archive(HERE / f"{name}.zip", folder / name)
    return folder / name


def new_layer(kind="sequential", fused=True):
    return build(megatron_config(**SIZES), fused, seed=1, spec=SPECS[kind]())


def assert_resumed(run, expected):
    assert_equal(run.optimizer_state(), expected)
    weights = parameters_of(run.layer)
    assert_equal(
        weights,
        {name: expected[f"{name}.param"].bfloat16().view_as(weights[name]) for name in weights},
    )


@pytest.mark.parametrize("kind", SPECS)
def test_a_plain_state_dict(stored, kind):
    layer = new_layer(kind)
    layer.load_state_dict(stored["model"])
    weights = parameters_of(layer)
    assert_equal(weights, {name: stored["model"][name] for name in weights})


@pytest.mark.parametrize("kind", SPECS)
def test_a_distributed_checkpoint_with_its_optimizer_state(stored, tmp_path, kind):
    run = Run(new_layer(kind)).resume(unpacked("one_bucket", tmp_path))
    assert_resumed(run, stored["one_bucket"])


def test_buckets_that_end_elsewhere_are_refused_and_then_converted(stored, tmp_path, monkeypatch):
    from megatron.core.dist_checkpointing.core import CheckpointingException
    from torch.distributed.checkpoint import CheckpointException

    old, new = unpacked("several_buckets", tmp_path), tmp_path / "converted"
    with pytest.raises((CheckpointingException, CheckpointException)):
        Run(new_layer(), **BUCKETS["several_buckets"]).resume(old)

    (script := tmp_path / "pretrain.py").write_text(
        "import sys\n"
        "from tests.megatron_experts.layers import build, megatron_config\n"
        "from tests.megatron_experts.released.record import BUCKETS, SIZES\n"
        "from tests.megatron_experts.training import Run\n"
        "run = Run(build(megatron_config(**SIZES), False, seed=1), **BUCKETS['several_buckets'])\n"
        "run.resume(sys.argv[1]).save(sys.argv[2], 'fully_reshardable')\n"
    )
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "argv", ["launcher", "--grouped-order", *map(str, (script, old, new))])
    with registration_undone():
        runpy.run_module("moeconf_kernels.megatron", run_name="__main__")
    plain_megatron = Run(new_layer(fused=False), **BUCKETS["several_buckets"])
    assert type(plain_megatron.layer.experts).__name__ == "SequentialMLP"
    assert_resumed(plain_megatron.resume(new, "fully_reshardable"), stored["several_buckets"])


def test_a_plain_optimizer_state_is_refused_and_opens_in_the_grouped_order(stored):
    def resume():
        run = Run(new_layer(fused=False), distributed=False)
        run.layer.load_state_dict(stored["model"])
        if not isinstance(run.parts[0].optimizer, torch.optim.Adam):
            # torch's Adam wrote the state, and Transformer Engine's refuses its counters.
            for moments in stored["optimizer"]["optimizer"]["state"].values():
                moments.pop("step", None)
        run.load_optimizer(stored["optimizer"])
        return run.optimizer.state_dict()["fp32_from_fp16_params"]

    with registration_undone():
        moeconf_kernels.register_megatron()
        with pytest.raises(ValueError, match="--grouped-order"):
            resume()
        moeconf_kernels.register_megatron(grouped_order=True)
        torch.testing.assert_close(resume(), stored["optimizer"]["fp32_from_fp16_params"])
