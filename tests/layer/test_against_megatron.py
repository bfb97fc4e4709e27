import copy
import re
from pathlib import Path

import pytest
import torch

from moeconf import MoEConfig
from moeconf.model.support import SUPPORT
from moeconf_kernels.layer import build_moe_layer
from tests.layer import cases
from tests.layer.cases import FEATURES, assert_close, make_batch, make_config, make_layer, step
from tests.layer.real_megatron import finish_step, megatron_layer, megatron_on_cpu

pytestmark = pytest.mark.filterwarnings("ignore")
TOLERANCE = 1e-5
MASKED = [name for name in cases.ROUTER_FEATURES if "quantile" not in name]


@pytest.fixture(scope="module", autouse=True)
def _megatron_on_cpu(megatron, tmp_path_factory):
    with megatron_on_cpu(tmp_path_factory.mktemp("world")):
        yield


def twins(edit):
    """Megatron's layer, and ours with the weights from its state dict."""
    theirs = megatron_layer(edit)
    theirs.load_state_dict(make_layer(edit).megatron_state_dict("sequential"))
    ours = build_moe_layer(make_config(edit), "cpu")
    ours.load_megatron_state_dict(theirs.state_dict())
    return ours, theirs


def compare_step(ours, theirs, batch):
    expected = step(theirs, batch, lambda x, **extras: theirs(x, **extras)[0])
    found = step(ours, batch)
    gradients = copy.deepcopy(ours)
    for name, parameter in gradients.named_parameters():
        parameter.data = found.pop(name)
    found |= {k: v for k, v in gradients.megatron_state_dict("sequential").items() if k in expected}
    assert_close(found, expected, TOLERANCE)


def compare_training(edit, masked):
    """Two micro-batches, the update of the router's state, and a step that depends on it."""
    ours, theirs = twins(edit)
    for seed in 0, 1:
        compare_step(ours, theirs, make_batch(seed, masked=masked))
    ours.finish_step()
    finish_step(theirs)
    assert_close(ours.router.state_dict(), theirs.router.state_dict(), TOLERANCE)
    compare_step(ours, theirs, make_batch(2, masked=masked))


@pytest.mark.parametrize("feature", FEATURES)
def test_outputs_and_gradients(feature):
    compare_training(FEATURES[feature], masked=False)


@pytest.mark.parametrize("feature", MASKED)
def test_with_a_padding_mask(feature):
    compare_training(FEATURES[feature], masked=True)


@pytest.mark.parametrize("feature", cases.ROUTER_FEATURES)
def test_in_evaluation(feature):
    ours, theirs = twins(FEATURES[feature])
    compare_step(ours.eval(), theirs.eval(), make_batch())


def test_a_batch_that_is_all_padding():
    x, grad, extras = make_batch(masked=True)
    extras["padding_mask"].fill_(True)
    compare_step(*twins(cases.EVERY_LOSS), (x, grad, extras))


def test_loss_scale(monkeypatch):
    from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler

    monkeypatch.setattr(MoEAuxLossAutoScaler, "main_loss_backward_scale", torch.tensor(7.0))
    ours, theirs = twins(cases.EVERY_LOSS)
    ours.set_loss_scale(7.0)
    compare_step(ours, theirs, make_batch())


def test_logged_losses():
    from megatron.core.transformer.moe.moe_logging import get_moe_metrics_tracker

    ours, theirs = twins(cases.EVERY_LOSS)
    tracker = get_moe_metrics_tracker()
    tracker.clear()
    for seed in 0, 1:
        compare_step(ours, theirs, make_batch(seed, masked=True))
    logged = {
        name.replace("load_balancing", "aux"): entry.values[0] / 2
        for name, entry in tracker.metrics.items()
    }
    assert_close(ours.statistics().losses, logged)


def test_initial_weights_have_megatrons_spread():
    edit = cases.GATED_SHARED | {"hidden_size": 512, "moe_ffn_hidden_size": 64}
    torch.manual_seed(0)
    theirs = dict(megatron_layer(edit).named_parameters())
    ours = build_moe_layer(make_config(edit), "cpu").megatron_state_dict()
    spreads = ({name: state[name].detach().std() for name in state} for state in (ours, theirs))
    assert_close(*spreads, tolerance=0.15)


def test_interleaved_rows_are_read_as_megatron_reads_them():
    from megatron.core.transformer.moe.experts import TEGroupedMLP

    layer = make_layer({"moe_mlp_glu_interleave_size": 4})
    stored = layer.megatron_state_dict()["experts.linear_fc1.weight5"]
    assert not torch.equal(stored, layer.experts.w1[5])
    assert torch.equal(TEGroupedMLP._remove_glu_interleaving(stored.T, 4).T, layer.experts.w1[5])


def test_the_table_has_every_field_that_megatrons_layer_reads(megatron):
    folder = Path(megatron.__file__).parent / "transformer"
    names = "moe_layer", "router", "moe_utils", "experts", "shared_experts", "token_dispatcher"
    files = [folder / "mlp.py", *(folder / "moe" / f"{name}.py" for name in names)]
    read = {field for file in files for field in re.findall(r"config\.(\w+)", file.read_text())}
    listed = {field for row in SUPPORT for field in row.fields}
    assert (read & MoEConfig.__dataclass_fields__.keys()) - listed == set()
