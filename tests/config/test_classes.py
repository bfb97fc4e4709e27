"""The config classes as dataclasses, and as bases of other people's."""

import copy
import dataclasses
import inspect
import math
import pickle
import subprocess
import sys

import pytest
import torch
import yaml

from moeconf import (
    ConfigError,
    ConfigWarning,
    Environment,
    MLATransformerConfig,
    ModelParallelConfig,
    MoEConfig,
    TransformerConfig,
    load,
    validate,
)
from moeconf.config.init_methods import NormalInit
from tests.config.corpus import BASE

pytestmark = pytest.mark.filterwarnings("error::moeconf.ConfigWarning")

MOE = BASE | {"num_moe_experts": 8, "moe_ffn_hidden_size": 512, "moe_aux_loss_coeff": 0.01}
RICH = MOE | {
    "moe_layer_freq": "[0]*2+[1]*6",
    "window_size": [127, 0],
    "wide_residual": {"num_streams": 2},
    "moe_backend": {"cuda": "torch"},
    "use_mup": True,
    "mup_base_hidden_size": 256,
}


@dataclasses.dataclass
class Job(MoEConfig):
    name: str = "job"
    tags: list[str] = dataclasses.field(default_factory=list)
    width_factor: int | None = None
    hidden_dropout: float = dataclasses.field(default=0.0, kw_only=True)

    def __post_init__(self):
        if self.width_factor:
            self.ffn_hidden_size = self.width_factor * self.hidden_size
        super().__post_init__()
        if not self.name:
            raise ValueError("a job needs a name")


@pytest.mark.parametrize("cls", [MoEConfig, Job])
@pytest.mark.parametrize(
    "duplicate",
    [
        lambda config: pickle.loads(pickle.dumps(config)),
        copy.copy,
        copy.deepcopy,
        dataclasses.replace,
        lambda config: config.with_overrides(),
        lambda config: type(config).from_config(config),
        lambda config: type(config)(**dataclasses.asdict(config)),
        lambda config: type(config)(**yaml.safe_load(yaml.safe_dump(config.to_dict()))),
    ],
    ids=["pickle", "copy", "deepcopy", "replace", "overrides", "from_config", "asdict", "yaml"],
)
def test_every_way_of_copying_gives_an_equal_config(cls, duplicate):
    config = cls(**RICH)
    twin = duplicate(config)
    assert twin == config
    assert twin is not config
    assert twin != config.with_overrides(hidden_size=2048)


def test_arguments_are_keywords_that_help_can_list():
    with pytest.raises(TypeError):
        TransformerConfig(8)
    parameters = inspect.signature(MoEConfig).parameters
    assert list(parameters) == [field.name for field in dataclasses.fields(MoEConfig)]
    assert parameters["moe_router_topk"].default == 2


def test_repr_shows_what_differs_from_the_defaults():
    text = repr(MoEConfig(**MOE))
    assert "num_moe_experts=8" in text
    assert "fp8" not in text


def test_replace_keeps_derived_values_and_with_overrides_derives_again():
    config = TransformerConfig(**BASE)
    kept = dataclasses.replace(config, hidden_size=2048, num_layers=2)
    assert (kept.ffn_hidden_size, kept.kv_channels) == (4096, 64)
    assert kept.output_layer_init_method == config.output_layer_init_method
    assert TransformerConfig(**kept.to_dict()) == kept
    derived = config.with_overrides(hidden_size=2048).with_overrides(num_layers=2)
    assert derived == TransformerConfig(**BASE | {"hidden_size": 2048, "num_layers": 2})


def test_with_overrides_keeps_later_assignments_and_the_target():
    config = load(MOE | {"moe_layer_freq": [1] * 8}, env=Environment(gpus=4))
    config.hidden_dropout = 0.0
    config.moe_layer_freq[0] = 0
    edited = config.with_overrides(hidden_size=2048)
    assert (edited.hidden_dropout, edited.moe_layer_freq[0]) == (0.0, 0)
    with pytest.raises(ConfigError, match="4"):
        config.with_overrides(expert_model_parallel_size=8)


def test_construction_changes_neither_its_arguments_nor_torch():
    # Real Megatron turns this off for the whole process, and other tests run it.
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = True
    arguments = MOE | {
        "recompute_modules": ["layernorm"],
        "moe_layer_recompute": True,
        "bf16": True,
        "disable_bf16_reduced_precision_matmul": True,
    }
    before = copy.deepcopy(arguments)
    with pytest.warns(ConfigWarning):
        config = MoEConfig(**arguments)
    assert arguments == before
    assert (config.recompute_modules, config.moe_layer_recompute) == (["layernorm", "moe"], False)
    assert torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction


def test_configs_share_no_lists():
    pattern = [1] * 8
    config = MoEConfig(**MOE, moe_layer_freq=pattern)
    pattern.clear()
    config.to_dict()["moe_layer_freq"].clear()
    MoEConfig(**MOE).offload_modules.append("core_attn")
    assert config.moe_layer_freq == config.with_overrides().moe_layer_freq == [1] * 8
    assert MoEConfig(**MOE).offload_modules == []


def test_one_error_holds_every_mistake_of_every_origin():
    mistakes = {"colour": 1, "bf16": "no", "moe_router_topk": 1, "expert_model_parallel_size": 3}
    with pytest.raises(ValueError, match="4 errors") as raised:
        MoEConfig(**MOE | mistakes)
    found = raised.value.diagnostics
    assert sorted(error.origin for error in found) == ["launch", "megatron", "schema", "schema"]
    assert pickle.loads(pickle.dumps(raised.value)).diagnostics == found
    assert validate(MOE | mistakes).errors == found
    assert "fix: moe_router_pre_softmax=True" in str(raised.value)


def test_warnings_point_at_the_caller_and_validate_emits_none():
    values = MOE | {"num_moe_experts": 64}
    with pytest.warns(ConfigWarning) as caught:
        MoEConfig(**values)
    assert [(w.filename, w.message.diagnostic.code) for w in caught] == [(__file__, "RTR004")]
    assert [found.code for found in validate(values).warnings] == ["RTR004"]


def test_a_default_config_draws_no_warning():
    assert validate(BASE).diagnostics == validate({}, cls=ModelParallelConfig).diagnostics == []


def test_ignored_rules_silence_warnings_and_launch_errors_only():
    values = MOE | {"num_moe_experts": 64, "moe_router_topk": 1, "expert_model_parallel_size": 3}
    codes = [found.code for found in validate(values).diagnostics]
    left = validate(values | {"ignored_rules": codes}).diagnostics
    assert sorted(codes) == ["MOE503", "RTR001", "RTR004"]
    assert sorted(found.code for found in left) == ["CFG009", "RTR001"]


def test_values_are_worked_out_as_far_as_they_can_be():
    report = validate(BASE | {"num_attention_heads": "many", "fp16": True, "bf16": True})
    assert (report.ok, report.config) == (False, None)
    assert report.values["ffn_hidden_size"] == 4096
    assert "kv_channels" not in report.values
    assert yaml.safe_load(yaml.safe_dump(report.values)) == report.values


@pytest.mark.parametrize(
    ("values", "cls"),
    [
        (BASE, TransformerConfig),
        (BASE | {"multi_latent_attention": True}, MLATransformerConfig),
        (MOE | {"multi_latent_attention": True}, MoEConfig),
    ],
)
def test_the_class_follows_from_the_values(values, cls):
    assert type(load(values)) is cls


def test_moe_config_with_the_flag_resolves_and_checks_as_mla():
    values = MOE | {"multi_latent_attention": True, "layernorm_epsilon": 1e-6}
    assert MoEConfig(**values).to_dict() == MLATransformerConfig(**values).to_dict()
    assert MoEConfig(**values, normalization="LayerNorm").normalization == "LayerNorm"
    assert MoEConfig(**MOE).normalization == "LayerNorm"
    with pytest.raises(ConfigError, match="ATT006"):
        MoEConfig(**values, attention_output_gate=True)


def test_an_mla_field_without_the_flag_warns_only_if_it_is_changed():
    MoEConfig(**MOE, kv_lora_rank=512)
    with pytest.warns(ConfigWarning, match="kv_lora_rank"):
        MoEConfig(**MOE, kv_lora_rank=256)


def test_init_methods_draw_with_the_derived_spread():
    config = TransformerConfig(**BASE, use_mup=True, mup_base_hidden_size=256)
    expected = {
        "embedding_init_method": 0.02,
        "init_method": 0.02 / 2,
        "output_layer_init_method": 0.02 / 2 / math.sqrt(16),
    }
    torch.manual_seed(0)
    for name, std in expected.items():
        tensor = torch.zeros(100_000)
        assert getattr(config, name)(tensor) is tensor
        assert tensor.std().item() == pytest.approx(std, rel=0.02)
        assert config.to_dict()[name] is None


def test_own_init_methods_are_kept_and_shared_with_the_embedding():
    @dataclasses.dataclass
    class Truncated:
        std: float

        def __call__(self, tensor):
            return torch.nn.init.trunc_normal_(tensor, std=self.std)

    own = Truncated(0.1)
    config = TransformerConfig(**BASE, init_method=own)
    assert config.init_method is config.embedding_init_method is own
    assert TransformerConfig(**config.to_dict()) == config
    written = TransformerConfig(**BASE, init_method={"std": 0.1}, embedding_init_method_std=1.0)
    assert (written.init_method, written.embedding_init_method) == (
        NormalInit(0.1),
        NormalInit(1.0),
    )
    assert written.to_dict()["init_method"] == {"std": 0.1}


def test_a_verdict_imports_neither_torch_nor_omegaconf():
    program = (
        "import pickle, sys, moeconf\n"
        f"pickle.dumps(moeconf.MoEConfig(**{RICH}))\n"
        f"assert not moeconf.validate({BASE} | {{'typo': 1}}).ok\n"
        "assert not {'torch', 'numpy', 'omegaconf', 'megatron'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_from_config_copies_state_without_resolving_again():
    config = TransformerConfig(**MOE, moe_layer_freq=[1] * 8)
    config.owner, config.hidden_size = config, 2048
    job = Job.from_config(config)
    assert (type(job), job.hidden_size, job.ffn_hidden_size) == (Job, 2048, 4096)
    assert (job.name, job.tags, job.q_lora_rank) == ("job", [], 512)
    assert job.owner is job
    assert job.moe_layer_freq is not config.moe_layer_freq
    narrowed = TransformerConfig.from_config(Job(**MOE, name="wide"))
    assert narrowed.with_overrides(hidden_size=512).ffn_hidden_size == 2048


def test_a_subclass_has_its_own_fields_defaults_and_post_init():
    job = Job("first", width_factor=3, **MOE)
    assert (job.name, job.ffn_hidden_size, job.hidden_dropout) == ("first", 3072, 0.0)
    wider = job.with_overrides(hidden_size=2048)
    assert (wider.name, wider.ffn_hidden_size) == ("first", 6144)
    assert load(MOE | {"name": "second"}, cls=Job).name == "second"


def test_a_subclass_reports_unknown_keywords_with_everything_else():
    values = MOE | {"name": "mine", "colour": 1, "moe_router_topk": 1}
    with pytest.raises(ConfigError) as raised:
        Job(**values)
    assert [found.code for found in raised.value.diagnostics] == ["CFG001", "RTR001"]
    assert validate(values, cls=Job).errors == raised.value.diagnostics


def test_validate_reports_what_a_subclass_raises():
    @dataclasses.dataclass(kw_only=True)
    class Named(TransformerConfig):
        name: str

    with pytest.raises(ValueError, match="needs a name"):
        Job(**MOE, name="")
    (found,) = validate(MOE | {"name": ""}, cls=Job).errors
    assert "needs a name" in found.message
    report = validate(BASE | {"bf16": 1}, cls=Named)
    assert [found.code for found in report.errors] == ["CFG002", "CFG010"]


def test_validate_checks_a_subclass_that_skips_the_shared_post_init():
    @dataclasses.dataclass
    class Unchecked(TransformerConfig):
        def __post_init__(self):
            pass

    assert validate(BASE, cls=Unchecked).config.ffn_hidden_size == 4096
    assert not validate(BASE | {"fp16": True, "bf16": True}, cls=Unchecked).ok
