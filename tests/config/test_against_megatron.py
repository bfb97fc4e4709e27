"""Conversions to and from the real Megatron, and fresh random configs judged by it."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from moeconf import MLATransformerConfig, ModelParallelConfig, MoEConfig, TransformerConfig
from tests.config.corpus import BASE

pytestmark = pytest.mark.filterwarnings("ignore")

MOE = BASE | {"num_moe_experts": 8, "moe_ffn_hidden_size": 512, "seq_length": 4096}


@pytest.mark.parametrize(
    ("cls", "values", "theirs"),
    [
        (ModelParallelConfig, {"params_dtype": "bfloat16"}, "ModelParallelConfig"),
        (TransformerConfig, BASE | {"activation_func": "squared_relu"}, "TransformerConfig"),
        (TransformerConfig, BASE | {"wide_residual": {"num_streams": 2}}, "TransformerConfig"),
        (TransformerConfig, BASE | {"init_method": {"std": 0.1}}, "TransformerConfig"),
        (TransformerConfig, BASE | {"enable_cuda_graph": True}, "TransformerConfig"),
        (MLATransformerConfig, BASE | {"use_mup": True}, "MLATransformerConfig"),
        (MoEConfig, MOE | {"activation_func": "quick_gelu"}, "TransformerConfig"),
        (MoEConfig, MOE | {"multi_latent_attention": True}, "MLATransformerConfig"),
    ],
)
def test_a_config_goes_to_megatron_and_comes_back(megatron, cls, values, theirs):
    config = cls(**values)
    real = config.to_megatron()
    assert type(real).__name__ == theirs
    assert type(real).__module__.startswith(megatron.__name__)
    extensions = {"seq_length": 4096} if cls is MoEConfig else {}
    assert cls.from_config(real).with_overrides(**extensions) == config


def test_megatron_gets_its_own_objects(megatron):
    real = TransformerConfig(
        **BASE,
        activation_func="silu",
        attention_backend="flash",
        window_size=[127, 0],
        pipeline_model_parallel_size=2,
        pipeline_dtype="bfloat16",
        pipeline_model_parallel_layout="Et*4|t*4L",
    ).to_megatron()
    assert real.activation_func is torch.nn.functional.silu
    assert real.attention_backend is megatron.transformer.enums.AttnBackend.flash
    assert (real.pipeline_dtype, real.window_size) == (torch.bfloat16, (127, 0))
    assert TransformerConfig.from_config(real).pipeline_model_parallel_layout == "Et*4|t*4L"


def test_from_config_resets_what_megatron_migrated(megatron):
    real = megatron.transformer.TransformerConfig(**BASE, enable_cuda_graph=True)
    config = TransformerConfig.from_config(real)
    assert (config.enable_cuda_graph, config.cuda_graph_impl) == (False, "local")


def test_from_config_resets_a_migrated_zero(megatron):
    real = megatron.transformer.TransformerConfig(**BASE, moe_hybridep_num_sms=0)
    config = TransformerConfig.from_config(real)
    assert (config.moe_hybridep_num_sms, config.moe_flex_dispatcher_num_sms) == (None, 0)


def test_to_megatron_names_the_missing_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "megatron.core.transformer.transformer_config", None)
    with pytest.raises(ImportError, match="megatron-core"):
        TransformerConfig(**BASE).to_megatron()


@pytest.mark.usefixtures("megatron")
def test_random_configs_get_megatrons_verdict():
    # The oracle patches torch, so it gets a process of its own.
    command = [sys.executable, "-m", "scripts.fuzz_against_megatron", "--cases", "300"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
