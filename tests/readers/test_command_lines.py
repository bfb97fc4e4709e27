import dataclasses
import pickle

import pytest

from moeconf import validate
from moeconf.config.versions import USUAL, closest
from moeconf.rules.command_line.declare import EXAMPLE_FLAGS
from tests.readers.helpers import (
    FLAG_RULES,
    QWEN3_MOE,
    assert_values,
    check,
    codes,
    files,
    only_error,
)
from tests.readers.oracle import TARGET

MODEL_ARGS = "MODEL_ARGS:\n" + "".join(
    f"  --{flag.strip().replace(' ', ': ')}\n" for flag in EXAMPLE_FLAGS.split("--")[1:]
)
TP, PP, EP = (f"{axis}_model_parallel_size" for axis in ("tensor", "pipeline", "expert"))


def flags(tmp_path, added, **options):
    return check(tmp_path, f"{EXAMPLE_FLAGS} {added}\n", "flags.txt", **options)


def yaml_flags(tmp_path, *lines, **options):
    return check(tmp_path, MODEL_ARGS + "".join(f"  {line}\n" for line in lines), **options)


@pytest.mark.parametrize(
    ("added", "expected"),
    [
        (
            "",
            {"apply_rope_fusion": False, "add_qkv_bias": True, "attention_softmax_in_fp32": False},
        ),
        (
            "--swiglu",
            {"ffn_hidden_size": 2688, "activation_func": "silu", "gated_linear_unit": True},
        ),
        ("--disable-bias-linear", {"bias_activation_fusion": False, "add_qkv_bias": False}),
        ("--sequence-parallel", {"sequence_parallel": False}),
        ("--num-experts 0", {"num_moe_experts": None}),
        ("--num-query-groups 4", {"num_query_groups": 16}),
        ("--group-query-attention", {"num_query_groups": 1}),
        ("--norm-epsilon=1e-6 --bf16", {"layernorm_epsilon": 1e-6, "pipeline_dtype": "bfloat16"}),
        (
            "--multi-latent-attention",
            {"kv_lora_rank": 32, "q_lora_rank": None, "normalization": "LayerNorm"},
        ),
        (
            "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1",
            {"virtual_pipeline_model_parallel_size": 4, "overlap_p2p_comm": True},
        ),
        (
            "--hybrid-layer-pattern 'M*M-/M*/M*' --position-embedding-type none",
            {"num_layers": 4, "mtp_num_layers": 2, "is_hybrid_model": True},
        ),
    ],
)
def test_renames_defaults_and_silent_changes(tmp_path, added, expected):
    report = flags(tmp_path, added)
    assert report.config is not None, report.errors
    assert_values(report, **expected)


def test_the_command_lines_own_defaults_draw_no_warning(tmp_path):
    rotary = "--position-embedding-type rope --rotary-base 500"
    report = flags(tmp_path, f"--vocab-size 1001 --tensor-model-parallel-size 2 {rotary}")
    assert report.diagnostics == []


@pytest.mark.parametrize(
    "text",
    [
        "# a comment\n" + EXAMPLE_FLAGS.replace(" --", " \\\r\n    --") + " \\\n",
        f"torchrun --nproc_per_node 8 pretrain_gpt.py {EXAMPLE_FLAGS}",
        EXAMPLE_FLAGS.replace(" ", "\n"),
        EXAMPLE_FLAGS.replace(" --", " \\\r--"),
        " ".join(f'"{word}"' for word in EXAMPLE_FLAGS.split()),
        MODEL_ARGS,
        MODEL_ARGS.removeprefix("MODEL_ARGS:\n"),
        MODEL_ARGS + "  --bf16: false\n  --num-experts: false\n  --no-such-flag: false\n",
        "BASE: &base\n" + MODEL_ARGS.removeprefix("MODEL_ARGS:\n") + "MODEL_ARGS:\n  <<: *base\n",
    ],
)
def test_every_way_to_write_a_command_line_means_the_same(tmp_path, text):
    report = check(tmp_path, text)
    assert report.diagnostics == []
    assert report.config == flags(tmp_path, "").config


def test_yaml_values_are_read_by_the_flags_type(tmp_path):
    report = yaml_flags(
        tmp_path,
        "--num-experts: '8'",
        "--moe-layer-freq: ([0]*2+[1]*6)",
        "--moe-aux-loss-coeff: 1e-3",
        "--recompute-granularity: selective",
        "--recompute-modules: '[layernorm mlp]'",
        "--qk-layernorm:",
        "--swiglu: yes",
        "--disable-bias-linear: true",
        "--window-size: (127,0)",
    )
    assert report.ok, report.errors
    assert_values(
        report,
        moe_layer_freq=[0, 0, 1, 1, 1, 1, 1, 1],
        moe_aux_loss_coeff=0.001,
        recompute_modules=["layernorm", "mlp"],
        qk_layernorm=True,
        gated_linear_unit=True,
        window_size=[127, 0],
    )


def test_megatron_lms_tests_escape_their_layouts(tmp_path):
    line = r"  --pipeline-model-parallel-layout: Et*4\\|t*4L"
    text = f"TEST_TYPE: regular\n{MODEL_ARGS}  --pipeline-model-parallel-size: 2\n{line}\n"
    assert check(tmp_path, text).config.pipeline_model_parallel_layout == "Et*4|t*4L"


def test_a_field_rule_speaks_of_flags_at_their_line(tmp_path):
    lines = ("--disable-bias-linear: true", "--num-experts: 60", "--expert-model-parallel-size: 8")
    found = only_error(yaml_flags(tmp_path, *lines))
    assert found.location.line in (9, 10)
    assert "--num-experts 60" in found.message
    assert "num_moe_experts" in found.fields
    assert yaml_flags(tmp_path, *lines, overrides=found.fix).ok


def test_text_has_lines_and_columns(tmp_path):
    assert only_error(flags(tmp_path, "\\\n  --bf16 --hidden-dropout 2")).location[1:] == (2, 10)


@pytest.mark.parametrize(
    ("added", "code", "said"),
    [
        ("--num-expert 8", "ARG001", "--num-experts"),
        ("--num_experts 8", "ARG001", "--num-experts"),
        ("--num-moe-experts 8", "ARG001", "--num-experts"),
        ("--kv-channels 6.5", "ARG003", "whole number"),
        ("--bf16 true", "ARG003", "takes no value"),
        ("--kv-channels", "ARG003", "needs a value"),
        ("--moe-token-dispatcher-type a2a", "ARG003", "Did you mean alltoall?"),
        ("--moe-layer-freq '[0, 1]*4'", "ARG003", "no spaces"),
        ("--tensor-model-parallel-size 0", "CFG004", "--tensor-model-parallel-size 0"),
        ("--kv-channels $NOT_SET_ANYWHERE", "ARG005", "--var NOT_SET_ANYWHERE="),
        ("--log-throughput ${MORE_FLAGS_NOT_SET}", "ARG005", "MORE_FLAGS_NOT_SET"),
    ],
)
def test_one_bad_flag_is_one_finding(tmp_path, added, code, said):
    found = only_error(flags(tmp_path, added))
    assert found.code == code
    assert said in found.message + found.hint


def test_flags_outside_the_model_never_stop_validation(tmp_path):
    report = yaml_flags(
        tmp_path,
        "--save: ${NOT_SET}/x",
        "--seed: $NOT_SET",
        "--lr: ${NOT_SET}",
        "--lr-decay-style: new",
    )
    assert report.config is not None
    assert codes(report.diagnostics) == ["ARG004"]


@pytest.mark.parametrize("optimizer", ["adam", "soap"])
def test_an_optimizer_that_is_not_modelled_can_only_add_memory(tmp_path, optimizer):
    added = f"--ffn-hidden-size 2000000 --optimizer {optimizer}"
    assert "MEM501" in codes(flags(tmp_path, added, device="h100").errors)


def test_missing_sizes(tmp_path):
    report = check(tmp_path, "--num-layers 8 --hidden-size 1024")
    assert codes(report.warnings) == ["ARG009"] * 3
    assert "--num-attention-heads" in only_error(report).message


def test_variables_become_numbers_switches_and_flags(tmp_path):
    variables = {"TP": "2", "ON": "true", "OFF": "false", "MORE": "--swiglu --kv-channels 32"}
    lines = ("--tensor-model-parallel-size: ${TP}", "--bf16: $ON", "--num-experts: ${OFF}")
    report = yaml_flags(tmp_path, *lines, "--kv-channels: ${NOT_SET:-16}", variables=variables)
    assert_values(report, bf16=True, num_moe_experts=None, kv_channels=16, **{TP: 2})
    assert_values(
        flags(tmp_path, "$MORE", variables=variables), gated_linear_unit=True, kv_channels=32
    )
    assert pickle.loads(pickle.dumps(report.config)) == report.config


def test_the_last_of_a_repeated_flag_wins(tmp_path):
    report = yaml_flags(tmp_path, "--num-layers: 4", "--hidden-size: '1024'")
    [found] = report.diagnostics
    assert (found.code, found.location.line, report.config.num_layers) == ("ARG006", 8, 4)
    assert "line 2" in found.message


def test_a_flag_that_lost_its_indentation(tmp_path):
    assert codes(check(tmp_path, MODEL_ARGS + "--bf16: true\n").diagnostics) == ["ARG007"]


@pytest.mark.parametrize(("listed", "errors"), [(1, []), (8, ["ARG206"]), (None, [])])
def test_a_variable_that_env_vars_does_not_list_is_unknown(tmp_path, listed, errors):
    name = "CUDA_DEVICE_MAX_CONNECTIONS" if listed else "OTHER"
    text = f"ENV_VARS:\n  {name}: {listed}\n{MODEL_ARGS}  --tensor-model-parallel-size: 2\n"
    report = check(tmp_path, text, device="h100", variables={})
    assert codes(report.errors) == errors
    assert ("variable CUDA_DEVICE_MAX_CONNECTIONS" in report.unchecked) == (listed is None)


def test_overrides_act_as_flags_would(tmp_path):
    added = "--sequence-parallel --num-layers-per-virtual-pipeline-stage 2 --swiglu"
    added += " --disable-bias-linear"
    overrides = {TP: "2", PP: 2, "num-experts": 4, "num_query_groups": 8, "hidden_size": 768}
    report = flags(tmp_path, added, overrides=overrides)
    assert report.ok, report.errors
    assert_values(
        report,
        sequence_parallel=True,
        virtual_pipeline_model_parallel_size=2,
        num_moe_experts=4,
        num_query_groups=8,
        ffn_hidden_size=2048,
    )
    assert only_error(flags(tmp_path, added, overrides={PP: "two"})).code == "CFG002"


def test_a_model_stands_in_for_architecture_flags(tmp_path):
    text = "--seq-length 64 --micro-batch-size 1 --expert-model-parallel-size 4 --num-layers 2"
    report = check(tmp_path, text, model=QWEN3_MOE)
    assert report.diagnostics == []
    assert_values(
        report,
        num_layers=2,
        num_moe_experts=24,
        num_query_groups=4,
        normalization="RMSNorm",
        add_qkv_bias=False,
        share_embeddings_and_output_weights=False,
        params_dtype="bfloat16",
    )


def test_an_architecture_from_the_checkpoint_is_unknown(tmp_path):
    report = check(tmp_path, "--use-checkpoint-args --seq-length 64 --micro-batch-size 1")
    assert (report.diagnostics, report.config) == ([], None)
    assert "num_attention_heads" in report.unchecked


@pytest.mark.parametrize("rule", FLAG_RULES, ids=lambda rule: rule.code)
def test_each_rules_example_breaks_it_alone(tmp_path, rule):
    env = dict(rule.env)
    if (minor := closest(rule.span.minors)) != USUAL:
        env["versions"] = env.get("versions", {}) | {"megatron-core": minor}
    report = flags(tmp_path, rule.bad, **env)
    found = [d for d in report.diagnostics if d.code == rule.code]
    assert found[0].location is not None
    assert set(codes(report.errors)) <= {rule.code}
    assert rule.fix in (None, found[0].fix)
    assert flags(tmp_path, "", **env).diagnostics == []


@pytest.mark.parametrize(("path", "answer"), files("megatron"))
def test_whole_files(path, answer):
    env = dataclasses.replace(TARGET, variables=answer.get("variables", {}))
    report = validate(path, env=env)
    assert codes(report.errors) == answer.get("errors", [])
    assert codes(report.warnings) == answer.get("warnings", [])
    if "repair" in answer:
        report = validate(path, env=env, overrides=answer["repair"])
        assert report.diagnostics == []
    assert_values(report, **answer["values"])


@pytest.mark.parametrize(
    "launcher", ["uv run torchrun --nnodes 2 a.py", "deepspeed --num_gpus=8 examples/a.py"]
)
def test_any_launcher_may_stand_in_front(tmp_path, launcher):
    assert check(tmp_path, f"{launcher} {EXAMPLE_FLAGS}", "job.txt").config.num_layers == 8


def test_a_space_after_a_backslash_is_named(tmp_path):
    found = only_error(flags(tmp_path, "\\\n--bf16 \\ \n--swiglu"))
    assert ("space follows the backslash" in found.message, found.location.line) == (True, 2)


@pytest.mark.parametrize(
    ("added", "meant"),
    [
        ("--tp 2", "--tensor-model-parallel-size"),
        ("--num-local-experts 8", "--num-experts"),
        ("--linear-attention-frq 4", "--linear-attention-freq"),
        ("--linear-attention-type gdn --linear-attention-freq 4", None),
    ],
)
def test_a_guess_knows_other_names_and_is_no_flag_that_is_given(tmp_path, added, meant):
    found = flags(tmp_path, added).diagnostics[0]
    assert found.hint.startswith(f"Did you mean {meant}?" if meant else "Remove it")


@pytest.mark.parametrize(
    "lines",
    [
        ["--num-query-groups: 4"],
        ["--pipeline-model-parallel-size: 2", "--num-layers-per-virtual-pipeline-stage: 3"],
    ],
)
def test_a_finding_stands_at_the_flag_that_it_names(tmp_path, lines):
    [found] = yaml_flags(tmp_path, *lines).diagnostics
    assert found.location.line == MODEL_ARGS.count("\n") + len(lines)


@pytest.mark.parametrize(
    ("last", "errors"), [("", ["MOE505"]), ("  --skip-train: true", []), ("MODE: inference", [])]
)
def test_what_fails_only_in_training_does_not_stop_inference(tmp_path, last, errors):
    added = ["--num-experts: 8", "--disable-bias-linear:", "--tensor-model-parallel-size: 2"]
    text = MODEL_ARGS + "".join(f"  {line}\n" for line in added) + last
    assert codes(check(tmp_path, text).errors) == errors
