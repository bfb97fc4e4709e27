"""Optimizer state that the other kind of experts saved is put right, or refused."""

import pytest

import moeconf_kernels
from tests.megatron_experts.layers import (
    build,
    layer_with,
    megatron_config,
    one_rank,
    parameters_of,
)
from tests.megatron_experts.training import BF16, Run, assert_equal

pytestmark = pytest.mark.triton
EITHER_WAY = pytest.mark.parametrize("grouped", [False, True], ids=["to grouped", "to sequential"])


@pytest.fixture(scope="module", autouse=True)
def _one_rank(megatron, tmp_path_factory):
    with one_rank(tmp_path_factory.mktemp("world")):
        yield


def saver_and_loader(grouped, edit=BF16, **settings):
    """The first has trained. The second has the other kind of experts."""
    specs = {True: layer_with(moeconf_kernels.megatron.FusedExperts), False: None}
    saver, loader = (
        Run(build(megatron_config(**edit), False, seed, specs[kind]), **settings)
        for seed, kind in enumerate([grouped, not grouped])
    )
    saver.train()
    return saver, loader


@EITHER_WAY
@pytest.mark.parametrize(
    "edit",
    [BF16, {}, BF16 | {"add_bias_linear": True, "hidden_size": 64, "moe_ffn_hidden_size": 32}],
    ids=["bf16", "float32", "biases"],
)
def test_the_default_format_is_reordered_as_it_loads(tmp_path, grouped, edit):
    saver, loader = saver_and_loader(grouped, edit)
    saver.save(tmp_path)
    assert_equal(loader.resume(tmp_path).optimizer_state(), saver.optimizer_state())


def test_the_format_that_rank_0_gathers_is_reordered_too(tmp_path):
    saver, loader = saver_and_loader(grouped=True)
    saver.save(tmp_path, "dp_zero_gather_scatter")
    loader.resume(tmp_path, "dp_zero_gather_scatter")
    assert_equal(loader.optimizer_state(), saver.optimizer_state())


def test_state_with_padding_between_its_parameters_is_refused(tmp_path):
    saver, loader = saver_and_loader(True, BF16 | {"add_bias_linear": True, "hidden_size": 48})
    saver.save(tmp_path)
    with pytest.raises(ValueError, match=r"another order.*no multiple of 64"):
        loader.resume(tmp_path)


@pytest.mark.parametrize("same_kind", [False, True])
def test_state_that_loads_before_the_weights_is_judged_at_the_first_step(tmp_path, same_kind):
    saver, loader = saver_and_loader(grouped=False)
    loader = Run(build(megatron_config(**BF16), False, seed=1)) if same_kind else loader
    saver.save(tmp_path)
    state = loader.read(tmp_path)
    weights = {
        key: value.clone() for key, value in saver.layer.state_dict().items() if "weight" in key
    }
    for parameter in loader.layer.parameters():
        parameter.data.normal_(std=0.3)
    loader.load_optimizer(state["optimizer"])
    loader.layer.load_state_dict(weights, strict=False)
    if same_kind:
        assert_equal(loader.train(1), saver.train(1))
    else:
        with pytest.raises(ValueError, match="before the model's weights"):
            loader.train(1)


def test_state_without_its_weights_cannot_be_judged_and_says_so(tmp_path):
    saver, loader = saver_and_loader(grouped=True)
    saver.save(tmp_path)
    state = loader.read(tmp_path)
    for parameter in loader.layer.parameters():
        parameter.data.normal_(std=0.3)
    loader.load_optimizer(state["optimizer"])
    with pytest.warns(UserWarning, match="cannot tell in which order"):
        loader.train()


@EITHER_WAY
@pytest.mark.parametrize(
    "edit",
    [BF16, {}, BF16 | {"gated_linear_unit": False, "moe_ffn_hidden_size": 32}],
    ids=["bf16", "float32", "square weights"],
)
def test_a_plain_state_dict_in_the_other_order_is_refused(grouped, edit):
    saver, loader = saver_and_loader(grouped, edit, distributed=False)
    theirs = {name: each.detach() for name, each in parameters_of(saver.layer).items()}
    for name, parameter in parameters_of(loader.layer).items():
        parameter.data.copy_(theirs[name])
    saver.load_optimizer(saver.optimizer.state_dict())  # its own order passes
    with pytest.raises(ValueError, match=r"another order.*plain state dict"):
        loader.load_optimizer(saver.optimizer.state_dict())
