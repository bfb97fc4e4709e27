import pytest
import torch

from moeconf_kernels.layer import build_moe_layer
from tests.layer import cases
from tests.layer.cases import assert_close, make_layer

WITH_BIASES = cases.BIASED | cases.LATENT_NORM | {"add_bias_linear": True}


def blank_twin(layer):
    return build_moe_layer(layer.config, "cpu")


@pytest.mark.parametrize("layout", ["sequential", "grouped"])
@pytest.mark.parametrize(
    "edit",
    [
        WITH_BIASES,
        cases.GATED_SHARED | cases.HASHED,
        WITH_BIASES | {"moe_mlp_glu_interleave_size": 4},
    ],
)
def test_round_trip(layout, edit):
    layer = make_layer(edit)
    twin = blank_twin(layer)
    twin.load_megatron_state_dict(
        layer.megatron_state_dict(layout) | {"experts.linear_fc1._extra_state": None}
    )
    assert_close(twin.state_dict(), layer.state_dict(), 0)


def test_the_default_layout_follows_moe_grouped_gemm():
    assert "experts.linear_fc2.weight7" in make_layer().megatron_state_dict()
    sequential = make_layer({"moe_grouped_gemm": False}).megatron_state_dict()
    assert "experts.local_experts.7.linear_fc2.weight" in sequential
    with pytest.raises(ValueError, match="none of sequential, grouped"):
        make_layer().megatron_state_dict("stacked")


def test_single_grouped_weights():
    layer = make_layer()
    twin = blank_twin(layer)
    twin.load_megatron_state_dict(
        {
            "router.weight": layer.router.weight,
            "experts.linear_fc1.weight": layer.experts.w1,
            "experts.linear_fc2.weight": layer.experts.w2,
        }
    )
    assert_close(twin.state_dict(), layer.state_dict(), 0)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"experts.linear_fc2.weight3": ...}, "missing keys: experts.linear_fc2.weight3$"),
        ({"router.bias": torch.zeros(8)}, "unexpected keys: router.bias$"),
        ({"experts.linear_fc1.weight8": torch.zeros(32, 32)}, "unexpected keys: .*weight8$"),
        ({"experts.linear_fc2.weight7": torch.zeros(32, 1)}, r"weight7 has shape \[32, 1\]"),
        ({"router.weight": None}, "router.weight is no tensor"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(edit, message):
    source = make_layer()
    state = {k: v for k, v in (source.megatron_state_dict() | edit).items() if v is not ...}
    layer = blank_twin(source)
    before = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    with pytest.raises(ValueError, match=message):
        layer.load_megatron_state_dict(state)
    assert_close(layer.state_dict(), before, 0)


def test_a_layer_on_the_meta_device_cannot_be_loaded():
    source = make_layer()
    with pytest.raises(ValueError, match="meta device"):
        build_moe_layer(source.config, "meta").load_megatron_state_dict(
            source.megatron_state_dict()
        )
