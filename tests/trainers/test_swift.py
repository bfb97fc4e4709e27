"""ms-swift's YAML and its `megatron` command."""

import codecs

import pytest

from moeconf.checking import check as checked
from moeconf.rules import rules_in
from tests.readers.helpers import QWEN3_MOE, assert_values, check, codes, only_error, pasted, write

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
    return pasted(result, found.fix, found.job)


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
        lora_dropout=None,
    )


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("sequence_parallel: true", {"sequence_parallel": False}),
        ("max_length: 512\npacking_length: 4096", {"seq_length": 4096}),
        ("tuner_type: lora", {"finetuning_type": "lora", "lora_rank": 8, "lora_dropout": 0.05}),
        ("tuner_type: lora\nlora_dropout: 0", {"lora_dropout": 0, "lora_expert_sharing": "none"}),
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
    report = check(tmp_path, rule.bad)
    assert codes(report.errors or report.diagnostics) == [rule.code]


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("expert_model_paralel_size: 2", "BRG002"),
        ("moe_router_topk: 2", "SWF001"),
        ("tuner_type: LoRA", "SWF002"),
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


def test_the_model_is_found_in_modelscopes_cache(tmp_path):
    write(tmp_path, QWEN3_MOE, "models/Qwen/Qwen3-30B-A3B/config.json")
    report = check(tmp_path, JOB, variables={"MODELSCOPE_CACHE": str(tmp_path)})
    assert_values(report, num_moe_experts=24)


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


SCRIPT = """\
#!/bin/bash
EP=4
NPROC_PER_NODE=8 \\
megatron sft \\
    --model Qwen/Qwen3-30B-A3B \\
    --dataset a b \\
    --expert_model_parallel_size $EP \\
    --moe_permute_fusion \\
    --max_length=2048
"""


def launch(folder, more="", script=SCRIPT, **arguments):
    return check(folder, f"{script.rstrip()} {more}\n", "train.sh", model=QWEN3_MOE, **arguments)


def test_a_command_gives_its_options_and_its_gpus(tmp_path):
    report = launch(tmp_path, "--no_moe_grouped_gemm --context-parallel 2")
    assert (report.errors, report.complete) == ([], True)
    assert_values(
        report,
        expert_model_parallel_size=4,
        moe_permute_fusion=True,
        moe_grouped_gemm=False,
        context_parallel_size=2,
        seq_length=2048,
    )
    assert "recompute_granularity" in report.values
    assert "REC006" not in codes(report.warnings)


def test_a_finding_points_at_the_assignment(tmp_path):
    found = only_error(launch(tmp_path, script=SCRIPT.replace("EP=4", "EP=3")))
    assert (found.code, found.location.line) == ("PAR502", 2)


def test_the_fix_of_a_command_is_an_option(tmp_path):
    content = SCRIPT.rstrip() + " --tensor_model_parallel_size 2"
    assert fix_of(tmp_path, content, "a.sh", model=QWEN3_MOE) == ["--sequence_parallel true"]


def test_an_unknown_value_leaves_its_field_open(tmp_path):
    report = launch(tmp_path, "--pipeline_model_parallel_size $PP --output_dir $OUT")
    assert (report.errors, list(report.missing.values())) == ([], ["--var PP=..."])
    assert "pipeline_model_parallel_size" not in report.values


def test_unknown_words_may_replace_any_default(tmp_path):
    assert only_error(launch(tmp_path, "--micro_batch_size 4")).code == "BAT501"
    report = launch(tmp_path, "--micro_batch_size 4 $MORE")
    assert (report.diagnostics, list(report.missing.values())) == ([], ["--var MORE=..."])


def test_an_unknown_count_of_nodes_is_not_one(tmp_path):
    script = SCRIPT.replace("EP=4", "EP=24\nexport NNODES=$WORLD_SIZE")
    report = launch(tmp_path, script=script)
    assert (report.errors, list(report.missing)) == ([], ["the GPU count"])
    assert launch(
        tmp_path, "--global_batch_size 24", script, variables={"WORLD_SIZE": "3"}
    ).complete


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("", ["SWF008"]),
        ("# export CUDA_DEVICE_MAX_CONNECTIONS=32\n", ["SWF008"]),
        ("echo CUDA_DEVICE_MAX_CONNECTIONS=32\n", ["SWF008"]),
        ("export CUDA_DEVICE_MAX_CONNECTIONS=32\nunset CUDA_DEVICE_MAX_CONNECTIONS\n", ["SWF008"]),
        ("CUDA_DEVICE_MAX_CONNECTIONS=32 ", []),
        ("export CUDA_DEVICE_MAX_CONNECTIONS=$QUEUES\n", []),
        ("read CUDA_DEVICE_MAX_CONNECTIONS < queues\nexport CUDA_DEVICE_MAX_CONNECTIONS\n", []),
        ("CUDA_DEVICE_MAX_CONNECTIONS=32\n", []),  # the caller may have exported the name
        ("env CUDA_DEVICE_MAX_CONNECTIONS=$QUEUES ", []),
        ("docker run -e CUDA_DEVICE_MAX_CONNECTIONS=32 -e A=1 image ", []),
        ("srun --export=ALL,CUDA_DEVICE_MAX_CONNECTIONS=32 ", []),
        ("#SBATCH --export=ALL,CUDA_DEVICE_MAX_CONNECTIONS=32\n", []),
    ],
)
def test_one_connection_is_assumed_only_where_the_script_sets_none(tmp_path, start, expected):
    script = f"#!/bin/bash\n{start}megatron sft --model a/b --use_megatron_fsdp true"
    assert codes(launch(tmp_path, script=script).errors) == expected


def test_a_command_overrides_the_yaml_that_it_names(tmp_path):
    write(tmp_path, JOB + "global_batch_size: 3\nENV: {NPROC_PER_NODE: 2}\n", "job.yaml")
    found = only_error(launch(tmp_path, script="megatron sft job.yaml"))
    assert (found.code, found.location[:2]) == ("BAT501", (str(tmp_path / "job.yaml"), 4))
    assert launch(tmp_path, "--global_batch_size 4", "megatron sft job.yaml").ok


def test_both_bridges_recompute_mtp_layers(tmp_path):
    more = "--mtp_num_layers 1 --recompute_granularity full --recompute_method uniform "
    more += "--recompute_num_layers 1"
    assert launch(tmp_path, more).ok
    assert launch(tmp_path, more + " --bridge_backend megatron-bridge").ok


def test_an_export_does_not_train(tmp_path):
    report = launch(tmp_path, "--tensor_model_parallel_size 2", SCRIPT.replace("sft", "export"))
    assert report.errors == []
    assert_values(report, forward_only=True, sequence_parallel=True)


def test_each_subcommand_has_its_own_defaults(tmp_path):
    more = "--group_by_length true"
    assert only_error(launch(tmp_path, more)).code == "SWF010"
    report = launch(tmp_path, more, SCRIPT.replace("sft", "export"))
    assert report.errors == []
    assert_values(report, attention_backend="unfused", recompute_granularity=None)


def test_a_command_for_transformers_is_never_ok(tmp_path):
    assert not launch(tmp_path, script=SCRIPT.replace("megatron", "swift")).ok


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: codecs.BOM_UTF8 + text,
        lambda text: b"$ " + text.partition(b"EP=4\n")[2].replace(b"$EP", b"4"),
    ],
)
def test_a_command_reads_alike_however_it_is_saved(tmp_path, saved):
    report = check(tmp_path, saved(SCRIPT.encode()), "pasted.txt", model=QWEN3_MOE)
    assert (report.values, report.complete) == (launch(tmp_path).values, True)


@pytest.mark.parametrize(
    ("overrides", "is_refused"),
    [
        ({"vllm_tensor_parallel_size": "2"}, False),
        ({"vllm_tensor_parallel_size": "0"}, True),
        ({"mcore_model": True}, True),
    ],
)
def test_an_override_of_an_own_option_is_checked_as_its_type(tmp_path, overrides, is_refused):
    text = "megatron rlhf --rlhf_type grpo --model Qwen/Qwen3-8B --vllm_mode server"
    report = check(tmp_path, text, "job.sh", overrides=overrides)
    assert [found.fields for found in report.errors] == ([tuple(overrides)] if is_refused else [])
