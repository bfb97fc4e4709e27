import copy
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from moeconf import ConfigError, ConfigWarning, Environment, MoEConfig, TransformerConfig, load
from moeconf.model.support import SUPPORT, refusals
from moeconf_kernels.layer import build_moe_layer, machine
from tests.layer import cases
from tests.layer.cases import assert_close, make_batch, make_config, make_layer, step

ROOT = Path(__file__).parents[2]
NEWEST = {"megatron_version": "0.21"}
REFUSED = {
    "fp8": {"fp8": "hybrid", "fp8_param": True, "fp8_recipe": "tensorwise"},
    "fp8_recipe": cases.FP8 | {"fp8_recipe": "delayed"},
    "fp8_param": cases.FP8 | {"fp8_param": True},
    "fp8_recipe_attrs": NEWEST | cases.FP8 | {"fp8_recipe_attrs": {"x_block_scaling_dim": 2}},
    "moe_latent_size": cases.FP8 | {"moe_latent_size": 64},
    "moe_ffn_hidden_size": cases.FP8 | {"moe_ffn_hidden_size": 192},
    "activation_func": cases.FP8 | {"activation_func": torch.tanh},
    "fp4": {"fp4": "e2m1"},
    "use_kitchen": {"use_kitchen": True},
    "activation_func_fp8_input_store": {"activation_func_fp8_input_store": True},
    "moe_dispatch_fwd_dtype": {"moe_dispatch_fwd_dtype": "mxfp8"},
    "moe_shortcut_connection": {"moe_shortcut_connection": True, "moe_shortcut_post_norm": True},
    "moe_paged_stash": {"moe_paged_stash": True},
    "moe_expert_rank_capacity_factor": {"moe_expert_rank_capacity_factor": 1.5},
    "moe_enable_routing_replay": {"moe_enable_routing_replay": True},
    "batch_invariant_mode": {"batch_invariant_mode": True},
    "moe_ep_invariant_combine": NEWEST | {"moe_ep_invariant_combine": True},
    "moe_training_matches_inference": NEWEST | {"moe_training_matches_inference": True},
    "moe_router_quantile_balancing_estimation_scope": NEWEST
    | {"moe_router_quantile_balancing_estimation_scope": "global_batch"},
    "moe_shared_expert_glu_interleave_size": cases.SHARED
    | {"moe_shared_expert_glu_interleave_size": 4, "use_grouped_gemm_for_shared_expert": True},
    "is_hybrid_model": cases.HASHED | {"is_hybrid_model": True},
    "add_bias_linear": cases.SHARED | {"add_bias_linear": True},
    "moe_apply_probs_on_input": {"moe_apply_probs_on_input": True},
}


def errors_of(config, *args, **kwargs):
    with pytest.raises(ConfigError) as raised:
        build_moe_layer(config, *args, **kwargs)
    return raised.value.diagnostics


def assigned(config, edit):
    """Skip validation, which would want a dozen other settings for some of these features."""
    config = copy.copy(config)
    vars(config).update(edit)
    return config


def test_the_table_has_every_moe_field_and_no_invented_one():
    listed = {field for row in SUPPORT for field in row.fields}
    fields = MoEConfig.__dataclass_fields__.keys()
    assert {name for name in fields if re.search("moe|expert|activation_func", name)} <= listed
    assert listed <= fields


def test_the_table_in_the_docs_is_current():
    from scripts.layer_table import PAGE, updated_page

    assert PAGE.read_text() == updated_page(), "run python -m scripts.layer_table"


def test_every_refusal_has_a_case():
    assert {row.fields[0] for row in SUPPORT if row.status == "refused"} == REFUSED.keys()


@pytest.mark.parametrize("field", REFUSED)
def test_what_is_not_built_is_refused_by_name_with_an_edit(field):
    edit = dict(REFUSED[field])
    config = assigned(make_config(megatron_version=edit.pop("megatron_version", None)), edit)
    (error,) = errors_of(config, "cpu")
    assert (error.code, error.fields[0]) == ("LAY001", field)
    assert field in error.message
    assert not list(refusals(assigned(config, error.fix), Environment()))


@pytest.mark.parametrize("version", ["0.16", "0.21"])
def test_a_config_for_another_release_builds(version):
    assert build_moe_layer(make_config(megatron_version=version), "cpu").plan.backend == "torch"


def test_a_fix_leads_to_a_layer():
    config = make_config(REFUSED["fp8"], moe_enable_routing_replay=True)
    first, second = errors_of(config, "cpu")
    layer = build_moe_layer(config.with_overrides(**first.fix, **second.fix), "cpu")
    assert layer.config.fp8 is None


def test_the_plan_says_what_runs_in_place_of_megatrons_kernels():
    edit = {"moe_permute_fusion": True, "moe_token_dispatcher_type": "flex"}
    layer = build_moe_layer(assigned(make_config(cases.recompute("moe")), edit), "cpu")
    assert (layer.plan.backend, layer.plan.dispatcher) == ("torch", "flex")
    assert layer.plan.recompute == ("moe",)
    for words in "cpu, not CUDA", "torch collectives carry it, not DeepEP", "moe_permute_fusion":
        assert words in str(layer.plan)
    assert make_layer().plan.notes == ()


def test_triton_on_a_cpu_is_refused(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    (error,) = errors_of(make_config(moe_backend="triton", moe_grouped_gemm=True), "cpu")
    assert (error.code, error.fix) == ("BKD001", {"moe_backend": "auto"})
    assert "cpu" in error.message
    assert all(way in error.hint for way in ("auto", "torch", "{cuda: triton"))


def test_settling_for_torch_on_a_gpu_warns_once(monkeypatch):
    monkeypatch.setattr(machine, "environment_of", lambda device: Environment(device="h100"))
    with pytest.warns(ConfigWarning, match="moe_grouped_gemm is false") as caught:
        build_moe_layer(make_config(), "cpu")
    assert [(w.message.diagnostic.code, w.filename) for w in caught] == [("LAY004", __file__)]


def test_the_torch_backend_needs_no_triton():
    script = """
import sys
sys.modules["triton"] = None
import pytest
from moeconf import ConfigError
from tests.layer.cases import *
layer = make_layer(DEEPSEEK, backend="auto")
assert step(layer, make_batch())["experts.w1"].any()
with pytest.raises(ConfigError, match="Triton is not installed"):
    make_layer(backend="triton")
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.parametrize("size", ["expert_model_parallel_size", "expert_tensor_parallel_size"])
def test_one_process_cannot_hold_a_parallel_layer(size):
    (error,) = errors_of(make_config({size: 2}), "cpu")
    assert (error.code, error.fix[size]) == ("LAY002", 1)
    assert "world size is 1" in error.message


def test_layer_numbers():
    config = make_config(cases.HASHED, num_layers=4, moe_layer_freq=[1, 0, 1, 0])
    assert build_moe_layer(config, "cpu").router.tid2eid is not None
    assert build_moe_layer(config, "cpu", layer_number=3).router.tid2eid is None
    assert build_moe_layer(make_config(moe_layer_freq=[0, 1]), "cpu").layer_number == 2
    for number in 0, 2, 5:
        (error,) = errors_of(config, "cpu", layer_number=number)
        assert error.code == "LAY003"


def test_other_things_than_moe_configs():
    dense = TransformerConfig(num_layers=1, hidden_size=32, num_attention_heads=4)
    assert errors_of(dense)[0].fields == ("num_moe_experts",)
    with pytest.raises(TypeError, match=r"moeconf\.load"):
        build_moe_layer(cases.BASE)


@pytest.mark.parametrize(
    ("edit", "dtype"),
    [
        ({}, torch.float32),
        ({"bf16": True}, torch.bfloat16),
        ({"fp16": True}, torch.float16),
        ({"params_dtype": "bfloat16"}, torch.bfloat16),
    ],
)
def test_dtypes(edit, dtype):
    layer = make_layer(cases.DEEPSEEK, cases.LATENT_NORM, edit)
    assert {parameter.dtype for parameter in layer.parameters()} == {dtype}
    assert layer(make_batch(dtype=dtype)[0]).dtype == dtype


def test_casting_the_layer_leaves_the_routers_state_exact():
    layer = make_layer(cases.BIASED)
    bias = layer.router.expert_bias.clone()
    layer.set_loss_scale(1.001)
    layer.bfloat16()
    assert layer.router.weight.dtype == torch.bfloat16
    assert torch.equal(layer.router.expert_bias, bias)
    assert layer.router.losses.scale == torch.tensor(1.001)


def test_initialization_uses_the_configs_methods_and_the_global_seed():
    methods = {
        "init_method": lambda weight: torch.nn.init.uniform_(weight, 1, 2),
        "output_layer_init_method": lambda weight: torch.nn.init.uniform_(weight, -2, -1),
    }
    config = make_config(cases.GATED_SHARED, cases.LATENT, methods)
    torch.manual_seed(3)
    first, second = build_moe_layer(config, "cpu"), build_moe_layer(config, "cpu")
    torch.manual_seed(3)
    assert_close(build_moe_layer(config, "cpu").state_dict(), first.state_dict(), 0)
    assert not torch.equal(first.experts.w1, second.experts.w1)
    assert len(first.experts.w1.unique(dim=0)) == 8
    for name, weight in first.named_parameters():
        assert (weight < 0).all() if name.endswith(("w2", "up.weight")) else (weight > 0).all()


def test_initialization_can_be_left_out():
    calls = []
    config = make_config(cases.BIASED, init_method=calls.append, perform_initialization=False)
    assert not build_moe_layer(config, "cpu").router.expert_bias.any()
    assert not calls


@pytest.mark.parametrize("assign", [False, True])
def test_a_layer_built_on_the_meta_device_can_be_filled(assign):
    source = make_layer(cases.DEEPSEEK)
    layer = build_moe_layer(make_config(cases.DEEPSEEK, init_model_with_meta_device=True))
    assert all(parameter.is_meta for parameter in layer.parameters())
    if not assign:
        layer.to_empty(device="cpu")
    layer.load_state_dict(copy.deepcopy(source.state_dict()), assign=assign)
    assert_close(step(layer.cpu(), make_batch()), step(source, make_batch()), 0)


def test_copies_of_a_layer_work():
    layer = make_layer(cases.DEEPSEEK)
    for other in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert_close(step(other, make_batch()), step(layer, make_batch()), 0)


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_the_shipped_configs_build(path):
    alone = {"expert_model_parallel_size": 1, "expert_tensor_parallel_size": 1}
    config = assigned(load(path), alone)
    shape = config.num_moe_experts, 2 * config.moe_ffn_hidden_size, config.hidden_size
    assert build_moe_layer(config, "meta").experts.w1.shape == shape


def test_assigned_values_are_checked_as_in_the_constructor():
    config = make_config({"num_layers": 2})
    config.moe_layer_freq, config.params_dtype = "[0]+[1]", torch.float16
    layer = build_moe_layer(config, "cpu")
    assert (layer.layer_number, layer.experts.w1.dtype) == (2, torch.float16)
    config.moe_router_load_balancing_type = "aux_los"
    with pytest.raises(ConfigError, match="Did you mean aux_loss"):
        build_moe_layer(config, "cpu")


def test_parallel_sizes_can_be_cut_without_the_rest_of_the_layout():
    config = load(ROOT / "configs/deepseek-v3.yaml")
    for axis in "tensor", "pipeline", "expert":
        setattr(config, f"{axis}_model_parallel_size", 1)
    config.moe_router_topk = 4
    layer = build_moe_layer(config, "meta")
    assert (len(layer.experts.w1), layer.config.moe_router_topk) == (256, 4)


def test_the_layer_is_judged_by_the_configs_release():
    config = make_config({"megatron_version": "0.21", "moe_router_qb_num_bins": 1000})
    assert build_moe_layer(config, "cpu").config.megatron_version == "0.21"
