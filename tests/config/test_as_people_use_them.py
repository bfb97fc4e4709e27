"""The config classes and targets inside other people's programs."""

import copy
import dataclasses

import numpy as np
import pytest
from omegaconf import OmegaConf

from moeconf import ConfigError, Environment, MoEConfig, validate
from moeconf.cli import main
from moeconf.devices import DEVICES, find_device
from tests.config.corpus import BASE

MOE = BASE | {"num_moe_experts": 8, "moe_ffn_hidden_size": 512, "add_bias_linear": False}


@pytest.mark.parametrize("edit", [{}, {"megatron_version": "0.18"}])
def test_omegaconf_takes_the_class_as_a_schema(edit):
    merged = OmegaConf.merge(OmegaConf.structured(MoEConfig), MOE | edit)
    assert OmegaConf.to_object(merged).ffn_hidden_size == 4096
    merged.moe_router_topk = 9
    with pytest.raises(ConfigError, match="RTR501"):
        OmegaConf.to_object(merged)


def test_omegaconf_gives_back_an_equal_config():
    config = MoEConfig(**MOE, moe_layer_freq=[0, 1] * 4, activation_func="silu")
    assert OmegaConf.to_object(OmegaConf.structured(config)) == config


@pytest.mark.parametrize("slots", [False, True])
def test_a_subclass_keeps_what_was_assigned(slots):
    @dataclasses.dataclass(kw_only=True, slots=slots)
    class Job(MoEConfig):
        name: str = "first"
        tags: list = dataclasses.field(default_factory=list)
        hidden_dropout: float = 0.0

    job = Job(**MOE)
    job.name = "later"
    job.tags.append("big")
    wider = job.with_overrides(hidden_size=2048)
    assert (wider.name, wider.tags, wider.ffn_hidden_size) == ("later", ["big"], 8192)
    assert Job.from_config(job) == copy.deepcopy(job) == job
    assert validate(MOE, cls=Job).values["hidden_dropout"] == 0
    assert not validate(MOE | {"moe_router_topk": 9}, cls=Job).ok


def test_numpy_values():
    assert Environment(gpus=np.int64(8)) == Environment(gpus=8)
    config = MoEConfig(**MOE)
    config.moe_layer_freq = np.array([0, 1] * 4)
    assert validate(config).values["moe_layer_freq"] == [0, 1] * 4


def test_a_flag_and_a_dtype_that_disagree():
    (found,) = validate(MOE | {"bf16": True, "params_dtype": "float16"}).diagnostics
    assert (found.code, found.fix) == ("NUM501", {"params_dtype": "bfloat16"})


@pytest.mark.parametrize(
    ("name", "capability", "memory"),
    [
        ("NVIDIA H100 80GB HBM3", (9, 0), 80),
        ("NVIDIA B300 SXM6 AC", (10, 3), 269),
        ("AMD Instinct MI300X VF", None, 192),
        ("NVIDIA A100-SXM4-40GB", (8, 0), 40),
        ("NVIDIA A800 80GB PCIe", (8, 0), 80),
        ("Tesla V100-SXM2-16GB", (7, 0), 16),
        ("NVIDIA H100 NVL", (9, 0), 94),
        ("NVIDIA GH200 480GB", (9, 0), 96),
        ("NVIDIA RTX A6000", (8, 6), 48),
        ("NVIDIA RTX 6000 Ada Generation", (8, 9), 48),
        ("NVIDIA GeForce RTX 4090 D", (8, 9), 24),
        ("RTX 4090", (8, 9), 24),
        ("AMD Instinct MI300X", None, 192),
        ("Ascend910B3", None, 64),
        ("910b", None, 64),
        ("L20", (8, 9), 48),
        ("A30", (8, 0), 24),
        ("h20", (9, 0), 96),
        ("NVIDIA H20-3e", (9, 0), 141),
        ("b200", (10, 0), 178),
        ("sm_90a", (9, 0), None),
    ],
)
def test_devices_as_tools_print_them(name, capability, memory):
    assert find_device(name)[2:] == (capability, memory)


def test_every_listed_device_is_found_and_its_memory_can_be_stated():
    assert [find_device(name) for name in DEVICES] == list(DEVICES.values())
    assert Environment(device="h20", memory_gib=141).accelerator.memory_gib == 141


def test_a_misspelt_package_gets_a_suggestion(capsys):
    with pytest.raises(SystemExit):
        main(["validate", "configs/tiny.yaml", "--version-of", "transformer_enigne=2.1"])
    assert "did you mean transformer_engine" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="did you mean transformer_engine"):
        validate(MOE, env=Environment(versions={"TE": "2.1", "transformers": "5.0"}))
