"""What the engine and its floors promise to the code above them."""

import subprocess
import sys

import pytest

from moeconf import Environment, MoEConfig, TransformerConfig, jobs, validate
from moeconf.config.catalog import JOB_SETTINGS, declared
from moeconf.config.subject import Subject, Unknown
from moeconf.engine import Job, Target, evaluate, judge
from moeconf.model.summary import summarize
from moeconf.readers.reading import Reading
from moeconf.releases import DEFAULT
from moeconf.rules.command_line.declare import EXAMPLE_FLAGS
from tests.config.corpus import BASE

MOE = BASE | {"num_moe_experts": 8, "moe_ffn_hidden_size": 512}
TOO_LARGE = MOE | {"bf16": True, "hidden_size": 8192, "moe_ffn_hidden_size": 10240}
NODE = Environment(gpus=8, device="h100")


def codes(report):
    return [found.code for found in report.diagnostics]


def test_a_verdict_tries_no_fix():
    edits = []
    job = Job(MoEConfig, MOE | {"moe_router_topk": 9})
    watched = job._replace(reread=lambda edit: edits.append(edit) or job.edited(edit))
    assert [f.diagnostic.code for f in evaluate(watched, DEFAULT, Target()).findings] == ["RTR501"]
    assert edits == []
    assert judge(watched, DEFAULT, Target()).errors[0].fix in edits


def test_a_misspelt_name_does_not_skip_a_rule():
    with pytest.raises(Unknown):
        _ = Subject({}).num_layers
    with pytest.raises(AttributeError):
        _ = Subject({}).num_layer


def test_the_order_of_rules_does_not_follow_from_imports():
    listing = "from moeconf.rules import all_rules; print(*all_rules())"
    orders = {
        subprocess.check_output([sys.executable, "-c", first + listing])
        for first in ("", "import moeconf.rules.launch.memory, moeconf.rules.layer; ")
    }
    assert len(orders) == 1


def test_job_settings_are_not_stated_by_default():
    assert {declared(name).default for name in JOB_SETTINGS} == {None}


@pytest.mark.parametrize(
    "setting",
    [
        {"optimizer_cpu_offload": True},
        {"use_megatron_fsdp": True},
        {"finetuning_type": "lora"},
        {"forward_only": True},
    ],
)
def test_rules_read_job_settings(setting):
    assert "MEM501" in codes(validate(TOO_LARGE, env=NODE))
    assert "MEM501" not in codes(validate(TOO_LARGE | setting, env=NODE))


def test_readers_fill_job_settings(tmp_path):
    flags = tmp_path / "flags.txt"
    flags.write_text(f"{EXAMPLE_FLAGS} --use-distributed-optimizer --rotary-base 500000")
    bridge = {"optimizer": {"use_distributed_optimizer": True}, "model": {"rotary_base": 500000}}
    for report in (validate(flags), validate(bridge)):
        assert report.values["use_distributed_optimizer"] is True
        assert report.values["rotary_base"] == 500000
    lora = validate({"model_name_or_path": "a", "finetuning_type": "lora", "lora_rank": 4})
    assert (lora.values["finetuning_type"], lora.values["lora_rank"]) == ("lora", 4)


def test_rotary_settings_need_no_latent_attention():
    config = TransformerConfig(**BASE, rotary_base=1e6, rotary_percent=0.5)
    assert (config.rotary_base, config.rotary_percent) == (1e6, 0.5)


def test_every_job_of_a_file_is_checked_and_the_first_that_trains_is_reported(monkeypatch):
    def read(file):
        readings = []
        for name, values in file.document.root.items():
            readings.append(reading := Reading())
            reading.name, reading.values = name, values | file.overrides
        return readings

    monkeypatch.setattr(jobs, "read_mapping", read)
    reference = MOE | {"forward_only": True, "num_layers": 4}
    assert validate({"reference": reference, "actor": MOE}).config.num_layers == 8
    report = validate({"reference": reference | {"moe_router_topk": 9}, "actor": MOE})
    assert [(found.code, found.job) for found in report.errors] == [("RTR501", "reference")]
    assert report.config is None


def test_no_backend_is_named_for_a_layer_that_cannot_be_built():
    values = MOE | {"bf16": True, "moe_grouped_gemm": True, "add_bias_linear": False}
    assert summarize(validate(values).values, NODE)["backend"]["name"] == "triton"
    refused = summarize(validate(values | {"fp4": "e2m1"}).values, NODE)["backend"]
    assert refused["name"] == "none"
    assert "fp4" in refused["reason"]
