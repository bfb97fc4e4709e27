"""slime's launch scripts."""

import codecs

import pytest

from moeconf.checking import check as checked
from moeconf.rules import rules_in
from tests.readers.helpers import QWEN3_MOE, assert_values, check, codes, only_error, pasted, write
from tests.shell.helpers import MODEL as FLAGS

MODEL = """\
MODEL_ARGS=(
    --num-layers 12 --hidden-size 1024 --ffn-hidden-size 256 --num-attention-heads 16
    --swiglu --disable-bias-linear --untie-embeddings-and-output-weights --norm-epsilon 1e-6
    --num-experts 24 --moe-ffn-hidden-size 256 --moe-router-topk 4 --moe-grouped-gemm
    --position-embedding-type rope --vocab-size 32000 --use-gated-attention
)
"""
SCRIPT = """\
#!/bin/bash
source "$(dirname "$0")/model.sh"
EP=4
ray job submit --runtime-env-json='{"env_vars": {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}}' \\
    -- python3 train.py --actor-num-nodes 1 --colocate "${MODEL_ARGS[@]}" \\
    --hf-checkpoint /models/tiny --rollout-batch-size 32 --rollout-max-response-len 8192 \\
    --sglang-cuda-graph-max-bs 8 --partial-rollout --expert-model-parallel-size $EP"""


def script(folder, more="", text=SCRIPT):
    write(folder, MODEL, "model.sh")
    return f"{text} \\\n    {more} --use-kl-loss\n"


def launch(folder, more="", text=SCRIPT, **arguments):
    return check(folder, script(folder, more, text), "train.sh", **arguments)


def test_what_slime_sets_by_itself(tmp_path):
    report = launch(tmp_path, model=QWEN3_MOE)
    assert (report.diagnostics, report.complete) == ([], True)
    assert_values(
        report,
        megatron_version="0.16",
        expert_model_parallel_size=4,
        params_dtype="bfloat16",
        use_distributed_optimizer=True,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",
        micro_batch_size=1,
        seq_length=8192,
        max_tokens_per_gpu=None,
        finetuning_type="full",
    )


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ("--fp16 --bf16", {"params_dtype": "float16", "bf16": False}),
        ("--n-samples-per-prompt 8 --num-steps-per-rollout 2", {"global_batch_size": 128}),
        ("--use-dynamic-batch-size --max-tokens-per-gpu 9216", {"max_tokens_per_gpu": 9216}),
        ("--max-tokens-per-gpu 9216", {"max_tokens_per_gpu": None}),
        ("--rollout-max-prompt-len 1024", {"seq_length": 9216}),
        ("--rollout-max-context-len 16384", {"seq_length": 16384}),
        ("--seq-length 32768", {"seq_length": 32768}),
        (
            "--optimizer-cpu-offload --use-precision-aware-optimizer",
            {"optimizer_cpu_offload": True},
        ),
        ("--freeze-params-name-list a b", {"finetuning_type": "freeze"}),
        ("--lora-rank 16", {"finetuning_type": "lora", "lora_rank": 16}),
        ("--lora-rank 16 --lora-dropout 0.1", {"lora_dropout": 0.1}),
        ("--moe-router-topk 2", {"moe_router_topk": 2}),
    ],
)
def test_what_flags_come_to(tmp_path, more, expected):
    report = launch(tmp_path, more)
    assert report.diagnostics == []
    assert_values(report, **expected)


@pytest.mark.parametrize("rule", [r for r in rules_in("slime") if r.bad], ids=lambda r: r.code)
def test_each_start_up_check_finds_its_example(tmp_path, rule):
    report = launch(tmp_path, rule.bad, model=QWEN3_MOE)
    assert codes(report.errors or report.diagnostics) == [rule.code]


@pytest.mark.parametrize(
    ("more", "code"),
    [
        ("--tensor-model-paralel-size 2", "ARG001"),
        ("--context_parallel_size 2", "ARG001"),
        ("--actor-num-gpu-per-node 4", "ARG001"),
        ("--actor-num-gpus-per-node four", "SLM001"),
        ("--debug-rollout-only", "FIL003"),
        ("--train-backend fsdp", "FIL003"),
    ],
)
def test_a_mistake_is_one_error_at_its_line(tmp_path, more, code):
    found = only_error(launch(tmp_path, more))
    assert (found.code, found.location.line) == (code, 8)


@pytest.mark.parametrize("more", ["--moe-token-dispatcher-type allgather", "--moe-paged-stash"])
def test_a_setting_without_effect_gets_a_warning(tmp_path, more):
    assert codes(launch(tmp_path, more).diagnostics) == ["SLM002"]


def test_the_actors_gpus_count_and_the_fix_is_a_flag(tmp_path):
    content = script(tmp_path, "--actor-num-gpus-per-node 2 --rollout-num-gpus 6")
    result = checked(write(tmp_path, content, "train.sh"))
    found = only_error(result.report)
    assert (found.code, found.location.line) == ("PAR502", 3)
    fix = pasted(result, found.fix)
    assert fix == ["--expert-model-parallel-size 2"]


def test_a_flag_that_contradicts_the_checkpoint_is_found_in_the_model_file(tmp_path):
    write(tmp_path, QWEN3_MOE | {"rms_norm_eps": 1e-5}, "tiny/config.json")
    found = only_error(launch(tmp_path, "--hf-checkpoint tiny"))
    assert (found.code, found.location[:2]) == ("SLM009", (str(tmp_path / "model.sh"), 3))


def test_a_note_says_why_the_flags_were_not_compared(tmp_path):
    def notes(more):
        result = checked(write(tmp_path, script(tmp_path, more), "train.sh"))
        return [note for note in result.notes if "were not compared" in note]

    (note,) = notes("")
    assert note.startswith("the model /models/tiny is no local folder")
    write(tmp_path, {"model_type": "unheard_of"}, "tiny/config.json")
    (note,) = notes("--hf-checkpoint tiny")
    assert "config.json was not used" in note


def test_the_actors_overrides_replace_the_flags(tmp_path):
    roles = "megatron:\n- role: actor\n  overrides:\n    moe_router_topk: 25\n"
    path = write(tmp_path, roles, "roles.yaml")
    found = only_error(launch(tmp_path, "--megatron-config-path roles.yaml"))
    assert found.location[:2] == (str(path), 4)
    assert not launch(tmp_path, "--megatron-config-path absent.yaml").complete


@pytest.mark.parametrize(
    "more", ["--pipeline-model-parallel-size $X", "--actor-num-gpus-per-node $X", "$X"]
)
def test_an_unknown_word_makes_the_check_partial(tmp_path, more):
    report = launch(tmp_path, more)
    assert report.diagnostics == []
    assert any("--var X=" in remedy for remedy in report.missing.values())


def test_without_its_model_file_the_architecture_is_open(tmp_path):
    report = launch(tmp_path, text=SCRIPT.replace("model.sh", "absent.sh"))
    assert (report.errors, "the architecture" in report.missing) == ([], True)


def test_a_model_file_reads_alone(tmp_path):
    report = check(tmp_path, MODEL, "model.sh")
    assert (report.errors, report.complete) == ([], False)
    assert_values(report, num_layers=12, num_moe_experts=24)


def test_a_model_files_memory_is_judged_only_with_a_layout(tmp_path):
    env = {"gpus": 8, "device": "h100", "memory_gib": 0.01}
    report = check(tmp_path, MODEL, "model.sh", **env)
    assert not any(found.code == "MEM501" for found in report.diagnostics)
    assert "expert_model_parallel_size (for the memory)" in report.missing
    report = check(tmp_path, MODEL, "model.sh", **env, overrides={"expert_model_parallel_size": 8})
    assert any(found.code == "MEM501" for found in report.diagnostics)


@pytest.mark.parametrize(
    "saved", [lambda text: text.replace(b"\n", b"\r\n"), lambda text: codecs.BOM_UTF8 + text]
)
def test_a_script_reads_alike_however_it_is_saved(tmp_path, saved):
    clean, content = launch(tmp_path), script(tmp_path)
    write(tmp_path, saved(MODEL.encode()), "model.sh")
    report = check(tmp_path, saved(content.encode()), "train.sh")
    assert (report.values, report.errors) == (clean.values, [])


@pytest.mark.parametrize("start", ["$ python3 train.py ", ""])
def test_a_pasted_command_reads_alike(tmp_path, start):
    flags = " ".join(MODEL.split()[1:-1]) + " --rollout-batch-size 32 --actor-num-nodes 1"
    report = check(tmp_path, start + flags, "pasted.txt")
    assert (report.diagnostics, report.complete) == ([], True)


@pytest.mark.parametrize(
    ("program", "is_read"),
    [("pretrain_gpt.py", True), ("my_pretrain.py", True), ("tools/convert_hf.py", False)],
)
def test_hf_checkpoint_alone_leaves_a_launch_to_megatrons_reader(tmp_path, program, is_read):
    (path := tmp_path / "job.sh").write_text(f"python {program} {FLAGS} --hf-checkpoint /m\n")
    report = checked(path).report
    assert report.values.get("num_layers") == (8 if is_read else None)
    assert ("FIL007" in [found.code for found in report.errors]) != is_read
