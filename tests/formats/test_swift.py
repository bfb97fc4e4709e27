"""ms-swift's YAML and its `megatron` command."""

import codecs

import pytest

from moeconf.checking import check as checked
from moeconf.rules import rules_in
from tests.formats.helpers import QWEN3_MOE, assert_values, check, codes, only_error, write

JOB = "model: Qwen/Qwen3-30B-A3B\nmicro_batch_size: 1\nrecompute_granularity: none\n"
DENSE = {key: value for key, value in QWEN3_MOE.items() if "expert" not in key} | {
    "model_type": "qwen3"
}
RAY = """\
rlhf_type: grpo
model: Qwen/Qwen3-8B
global_batch_size: 32
tensor_model_parallel_size: 4
recompute_method: null
recompute_granularity: none
train:
  gpus: 8
  tensor_model_parallel_size: 2
rollout:
  gpus: 4
  vllm_tensor_parallel_size: 4
"""


def fix_of(folder, content, name="config.yaml", **arguments):
    result = checked(write(folder, content, name), **arguments)
    found = only_error(result.report)
    return [result.spell[found.job](field, value) for field, value in found.fix.items()]


def test_the_defaults_are_ms_swifts(tmp_path):
    content = "model: a/b\ntensor_model_parallel_size: 2\nsequence_parallel: true"
    report = check(tmp_path, content, model=QWEN3_MOE, gpus=8)
    assert report.ok
    assert report.complete
    assert_values(
        report,
        megatron_version="0.18",
        expert_tensor_parallel_size=1,
        global_batch_size=16,
        recompute_granularity="selective",
        moe_token_dispatcher_type="alltoall",
        moe_grouped_gemm=True,
        moe_aux_loss_coeff=0,
        variable_seq_lengths=True,
        overlap_p2p_comm=False,
        calculate_per_token_loss=True,
        params_dtype="bfloat16",
        use_distributed_optimizer=True,
        grad_reduce_in_bf16=False,
        finetuning_type="full",
        lora_rank=None,
    )


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("sequence_parallel: true", {"sequence_parallel": False}),
        ("max_length: 512\npacking_length: 4096", {"seq_length": 4096}),
        ("tuner_type: lora", {"finetuning_type": "lora", "lora_rank": 8}),
        ("freeze_parameters: [a, b]", {"finetuning_type": "freeze"}),
        ("optimizer: dist_muon", {"use_distributed_optimizer": False}),
        ("torch_dtype: float16", {"fp16": True, "bf16": False, "params_dtype": "float16"}),
        ("fp8_format: e4m3\nfp8_param_gather: yes", {"fp8": "e4m3", "fp8_param": True}),
        ("attention_backend: flash_3", {"attention_backend": "flash"}),
        ("moe_aux_loss_coeff: [1e-3]", {"moe_aux_loss_coeff": 0.001}),
        ("megatron_extra_kwargs: {moe_router_topk: 2}", {"moe_router_topk": 2}),
        (
            "use_precision_aware_optimizer: true\nmain_grads_dtype: bf16",
            {"grad_reduce_in_bf16": True},
        ),
        (
            "pipeline_model_parallel_size: 2\ndecoder_last_pipeline_num_layers: 5",
            {"num_layers_in_last_pipeline_stage": 5},
        ),
        (
            "pipeline_model_parallel_size: 2\npipeline_model_parallel_layout: Ettt|ttt|ttt|tttL",
            {"virtual_pipeline_model_parallel_size": 2, "batch_p2p_comm": False},
        ),
    ],
)
def test_what_options_come_to(tmp_path, lines, expected):
    report = check(tmp_path, JOB + lines, model=QWEN3_MOE)
    assert report.errors == []
    assert_values(report, **expected)


@pytest.mark.parametrize("rule", [r for r in rules_in("swift") if r.bad], ids=lambda r: r.code)
def test_each_start_up_check_finds_its_example(tmp_path, rule):
    assert only_error(check(tmp_path, rule.bad)).code == rule.code


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("expert_model_paralel_size: 2", "BRG002"),
        ("moe_router_topk: 2", "SWF001"),
        ("max_length: long", "SWF002"),
        ("tensor_model_parallel_size: [2, 4]", "SWF002"),
        ("megatron_extra_kwargs: {moe_router_top_k: 2}", "BRG002"),
        ("expert_model_parallel_size: 5", "MOE503"),
    ],
)
def test_a_mistake_is_one_error_at_its_line(tmp_path, line, code):
    found = only_error(check(tmp_path, JOB + line, model=QWEN3_MOE))
    assert (found.code, found.location.line) == (code, 4)


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("expert_model_parallel_size: 2", "SWF003"),
        ("use_fused_mhc: true", "SWF003"),
        ("megatron: {pipeline_model_parallel_size: 2}", "FIL020"),
    ],
)
def test_a_setting_without_effect_gets_a_warning(tmp_path, line, code):
    assert codes(check(tmp_path, JOB + line, model=DENSE).diagnostics) == [code]


def test_other_options_are_passed_over(tmp_path):
    others = "lr: 1e-5\noffload_model: true\nsequence_parallel_size: 2\ndataset: [a, b]"
    assert check(tmp_path, JOB + others).diagnostics == []


def test_a_file_for_transformers_is_no_job(tmp_path):
    content = "model: a/b\ntuner_type: lora\nlora_rank: 8\nlearning_rate: 1e-4"
    assert only_error(check(tmp_path, content)).code == "FIL003"


def test_version_3_takes_megatrons_arguments(tmp_path):
    report = check(tmp_path, JOB + "train_type: lora\nmoe_router_topk: 2", model=QWEN3_MOE)
    assert report.errors == []
    assert_values(report, finetuning_type="lora", moe_router_topk=2, megatron_version="0.16")


def test_ray_takes_the_train_group(tmp_path):
    report = check(tmp_path, RAY, model=DENSE)
    assert (report.diagnostics, report.complete) == ([], True)
    assert_values(report, tensor_model_parallel_size=2, calculate_per_token_loss=False)
    assert only_error(check(tmp_path, RAY.replace("32", "16"))).code == "SWF014"


def test_a_fix_is_in_ms_swifts_words(tmp_path):
    content = JOB + "decoder_last_pipeline_num_layers: 4"
    assert fix_of(tmp_path, content) == ["remove decoder_last_pipeline_num_layers"]


@pytest.mark.parametrize(
    "saved", [lambda text: text.replace(b"\n", b"\r\n"), lambda text: codecs.BOM_UTF8 + text]
)
def test_yaml_reads_alike_however_it_is_saved(tmp_path, saved):
    assert check(tmp_path, saved(RAY.encode())) == check(tmp_path, RAY)
