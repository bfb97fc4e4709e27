"""Edits of scripts and commands. `@` stands for a launch, and `--tp` for the flag of TP."""

import shutil
import subprocess

import pytest

from moeconf import Environment
from moeconf.fixes import Obstacle
from tests.fixes.formats import FLAGS, MODEL, checked, fixed, rewritten

TP = "tensor_model_parallel_size"
LAUNCH = f"python pretrain_gpt.py {' '.join(FLAGS)}"
LAYOUT = {"pipeline_model_parallel_layout": "Et|(tt|)*3tL"}
NO_BF16 = {"bf16": False}


def full(text):
    text = text.replace("--tp", "--tensor-model-parallel-size").replace("@ ", f"{LAUNCH} ")
    return text.replace("--layout", "--pipeline-model-parallel-layout")


VALUES = [
    ("@ --tp 3 # three", "@ --tp 2 # three"),
    ('@ "--tp=3"', '@ "--tp=2"'),
    ("@ --tp '3'", "@ --tp '2'"),
    ("TP=3\n@ --tp $TP", "TP=2\n@ --tp $TP"),
    ('TP=${NO_TP:-3}\necho "$TP"\n@ --tp "${TP}"', 'TP=${NO_TP:-2}\necho "$TP"\n@ --tp "${TP}"'),
    ("A=3\nB=$A\nARGS=(--tp $B)\n@ ${ARGS[@]}", "A=2\nB=$A\nARGS=(--tp $B)\n@ ${ARGS[@]}"),
    ('ARGS=("--tp 3")\n@ ${ARGS[@]}', 'ARGS=("--tp 2")\n@ ${ARGS[@]}'),
    ('A="--tp 3"\nA="$A --bf16"\n@ $A', 'A="--tp 2"\nA="$A --bf16"\n@ $A'),
    ('bash -c "@ --tp 3"', 'bash -c "@ --tp 2"'),
    ("bash <<EOF\n@ --tp 3\nEOF", "bash <<EOF\n@ --tp 2\nEOF"),
    # A variable that feeds something else stays.
    ("T=3\n@ --tp $T --save out/$T", "T=3\n@ --tp 2 --save out/$T"),
    ("T=3\n@ --tp $T > log_$T", "T=3\n@ --tp 2 > log_$T"),
    ("T=3\nmkdir tp$T\n@ --tp=$T", "T=3\nmkdir tp$T\n@ --tp=2"),
    ("T=3\nfalse && cp $T b\n@ --tp $T", "T=3\nfalse && cp $T b\n@ --tp 2"),
    ("T=3\nN=$((8 * T))\n@ --tp $T --seed $N", "T=3\nN=$((8 * T))\n@ --tp 2 --seed $N"),
    ("T=3\necho $T > tp.txt\n@ --tp $T", "T=3\necho $T > tp.txt\n@ --tp 2"),
    ("export T=3\n@ --tp $T", "export T=3\n@ --tp 2"),
    ("@ --tp $((1 + 2)) --bf16", "@ --tp 2 --bf16"),
    ('A="--tp 3"\ncp $A\n@ $A', 'A="--tp 3"\ncp $A\n@ $A --tp 2'),
    # A flag that is not there goes on the launch.
    ("@ --bf16 2>&1 | tee log", "@ --bf16 --tp 2 2>&1 | tee log"),
    ('@ --bf16 "$@"', '@ --bf16 --tp 2 "$@"'),
    ("@ \\\n\t--bf16  # last\nls", "@ \\\n\t--bf16 \\\n\t--tp 2  # last\nls"),
    ('A=(--bf16)\n@ \\\n  "${A[@]}"', 'A=(--bf16)\n@ \\\n  "${A[@]}" \\\n  --tp 2'),
    ('C="@ --bf16"\neval $C', 'C="@ --bf16 --tp 2"\neval $C'),
    ('export C="@ --bf16"\nbash -c "$C"', 'export C="@ --bf16 --tp 2"\nbash -c "$C"'),
    ('go() { "$@"; }\ngo @ --bf16', 'go() { "$@"; }\ngo @ --bf16 --tp 2'),
]
REMOVALS = [
    ("@ --bf16 --swiglu", "@ --swiglu"),
    ("@ \\\n  --bf16 \\\n  --swiglu", "@ \\\n  --swiglu"),
    ("@ \\\n  --swiglu \\\n  --bf16\nls", "@ \\\n  --swiglu\nls"),
    ("@ \\\n  --bf16 --swiglu", "@ \\\n  --swiglu"),
    ("A=(\n  --bf16\n  --swiglu\n)\n@ ${A[@]}", "A=(\n  --swiglu\n)\n@ ${A[@]}"),
    ("A=(\n  --bf16  # why\n)\n@ ${A[@]}", "A=(\n  # why\n)\n@ ${A[@]}"),
    ('A=("--bf16" --swiglu)\n@ "${A[@]}"', 'A=(--swiglu)\n@ "${A[@]}"'),
    ('A="--swiglu --bf16"\n@ $A', 'A="--swiglu"\n@ $A'),
    ("@ --bf16 --swiglu --bf16", "@ --swiglu"),
]
QUOTED = [
    ("@ --layout x", "@ --layout 'Et|(tt|)*3tL'"),
    ('@ --layout "x"', '@ --layout "Et|(tt|)*3tL"'),
    ('A="--layout x"\n@ $A', 'A="--layout Et|(tt|)*3tL"\n@ $A'),
    ('eval "@ --layout x"', "eval \"@ --layout 'Et|(tt|)*3tL'\""),
    ("bash -c '@ --bf16'", "bash -c '@ --bf16 --layout \"Et|(tt|)*3tL\"'"),
]
CASES = [
    *((before, {TP: 2}, after) for before, after in VALUES),
    *((before, NO_BF16, after) for before, after in REMOVALS),
    *((before, LAYOUT, after) for before, after in QUOTED),
    ("@ \\\n  --bf16", NO_BF16 | {"fp16": True}, "@ \\\n  --fp16"),
    (
        'M="mlp moe"\n@ --recompute-modules $M --bf16',
        {"recompute_modules": ["moe"]},
        'M="moe"\n@ --recompute-modules $M --bf16',
    ),
    (
        'M="mlp moe"\nE=\n@ --recompute-modules $M $E',
        {"recompute_modules": None},
        'M="mlp moe"\nE=\n@ $E',
    ),
]


@pytest.mark.parametrize(("before", "edit", "after"), CASES)
def test_a_script(before, edit, after):
    assert rewritten("run.sh", full(before), edit) == full(after)


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(("before", "edit", "after"), CASES)
def test_bash_gives_the_program_the_words_that_were_verified(tmp_path, before, edit, after):
    program = tmp_path / "python"
    program.write_text('#!/bin/sh\nshift\nprintf "%s\\n" "$@" > words\n')
    program.chmod(0o755)
    script = f'PATH="{tmp_path}:$PATH"\n{full(after)}\n'
    subprocess.run(["bash", "-c", script], cwd=tmp_path, capture_output=True, check=False)
    (job,) = checked("run.sh", full(after)).jobs_with({})
    words = [word.text for word in job.launch.started.command.words]
    assert (tmp_path / "words").read_text().splitlines() == words


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("--bf16\n--num-layers 8 # deep\n", "--num-layers 8 # deep\n--tp 2\n"),
        ("--num-layers 8 \\\n--bf16\n", "--num-layers 8 \\\n--tp 2\n"),
        ("$ @ \\\n>   --bf16 \\\n>   --swiglu", "$ @ \\\n>   --swiglu \\\n    --tp 2"),
    ],
)
def test_pasted_text(before, after):
    assert rewritten("flags.txt", full(before), NO_BF16 | {TP: 2}) == full(after)


def test_a_flag_is_removed_although_an_unknown_word_may_set_it():
    assert rewritten("run.sh", full("@ --bf16 $MORE"), NO_BF16) == full("@ $MORE")


@pytest.mark.parametrize(
    ("script", "warns"),
    [
        ("A=(--tp 4)\n@ ${A[@]} --bf16\n@ ${A[@]} --tp 2", False),
        ("source base.sh\n@ ${A[@]} --tp 2", False),
        ("A=(--tp 4)\n@ ${A[@]} --tp 2", True),
        ("A=(--tp 4)\n@ ${A[@]} --bf16\n@ --tp 2 ${A[@]}", True),
        ("A=(--tp 4 --tp 2)\n@ ${A[@]} --bf16\n@ ${A[@]}", True),
    ],
)
def test_to_override_a_shared_flag_is_no_slip(script, warns):
    result = checked("run.sh", full(script), {"base.sh": full("A=(--tp 4)")})
    assert ("ARG006" in [found.code for found in result.report.warnings]) == warns


def test_one_launch_of_two_changes_alone():
    text = full("A=(--tp 4)\n@ ${A[@]} --bf16\n@ ${A[@]} --fp16\n")
    after = rewritten("run.sh", text, {TP: 2}, job="launch 2 (line 3)")
    assert after == text.replace("--fp16", full("--fp16 --tp 2"))
    assert rewritten("run.sh", text, {"--tensor-model-parallel-size": False}) is Obstacle.SHARED


@pytest.mark.parametrize(
    "text",
    ["T=3\n@ --tp $T --seed 1\n@ --tp $T --seed 2", "T=3\nfor i in a b; do\n@ --tp $T\ndone"],
)
def test_a_finding_of_several_launches_is_fixed_in_all(text):
    result = checked("run.sh", full(text))
    (found,) = result.report.errors
    assert fixed(result, found) == full(text).replace("T=3", f"T={found.fix[TP]}")


def test_a_sourced_file_is_overridden_on_the_launch():
    others = {"model.sh": full("T=3\nMODEL=(--tp $T --bf16)\n")}
    text = full('source model.sh\n@ "${MODEL[@]}"\n')
    assert rewritten("run.sh", text, {TP: 2}, others) == text.replace('"\n', full('" --tp 2\n'))
    assert rewritten("run.sh", text, NO_BF16, others) is Obstacle.OTHER_FILE


def test_a_launch_in_a_sourced_file_is_changed_only_through_its_variable():
    others, text = {"go.sh": full("@ --tp $T\n")}, "T=3\nsource go.sh\n"
    assert rewritten("run.sh", text, {TP: 2}, others) == "T=2\nsource go.sh\n"
    assert rewritten("run.sh", text, {"bf16": True}, others) is Obstacle.OTHER_FILE


@pytest.mark.parametrize("text", ["T=${T:-1}\n@ --tp $T", "@ --tp $1", "@ --tp $UNSET"])
def test_a_value_from_outside_is_not_written_over(text):
    options = {"env": Environment(variables={"T": "3"}), "script_args": ["3"]}
    assert rewritten("run.sh", full(text), {TP: 2}, **options) is Obstacle.FROM_OUTSIDE


def test_slimes_model_file_and_own_flags():
    text = "MODEL_ARGS=(\n   " + "\n   ".join(FLAGS) + "\n)\n"
    assert rewritten("model.sh", text, {TP: 2}) == text.replace("\n)", full("\n   --tp 2\n)"))
    launch = f"{text}python train.py --rollout-batch-size 8 ${{MODEL_ARGS[@]}} "
    lengths = "--rollout-max-prompt-len 24 --rollout-max-response-len "
    after = rewritten("run.sh", f"{launch}{lengths}2024", {"seq_length": 1024})
    assert after == f"{launch}{lengths}1000"


ACTOR, REF = (f"actor_rollout_ref.{role}.megatron" for role in ("actor", "ref"))
VERL = (
    "python -m verl.trainer.main_ppo model_engine=megatron algorithm.adv_estimator=grpo "
    "actor_rollout_ref.actor.use_kl_loss=True actor_rollout_ref.actor.use_dynamic_bsz=True"
)


def test_verls_overrides():
    launch = f"{VERL} {ACTOR}.pipeline_model_parallel_size=5 trainer.nnodes=5"
    text = f"T=4\n{launch} \\\n  {ACTOR}.{TP}=$T \\\n  actor_rollout_ref.rollout.{TP}=$T $@\n"
    after = rewritten("run.sh", text, {TP: 2, **LAYOUT}, model=MODEL)
    layout = f"+{ACTOR}.override_transformer_config.pipeline_model_parallel_layout"
    added = f""" \\\n  '{layout}="Et|(tt|)*3tL"' $@"""
    assert after == text.replace(f"{ACTOR}.{TP}=$T", f"{ACTOR}.{TP}=2").replace(" $@", added)


def test_a_variable_of_two_jobs_changes_if_both_are_fixed():
    text = f"T=3\n{VERL} {ACTOR}.{TP}=$T {REF}.{TP}=$T\n"
    result = checked("run.sh", text, model=MODEL)
    after = result.fixes.patch_for(result.report.errors).after
    assert after == text.replace("T=3", "T=4")
    assert checked("run.sh", after, model=MODEL).report.ok


SWIFT = "megatron sft --model a/b"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", """ --megatron_extra_kwargs '{"qk_layernorm": true}'"""),
        (
            """ --megatron-extra-kwargs '{"qk_layernorm": false}'""",
            """ --megatron-extra-kwargs '{"qk_layernorm": true}'""",
        ),
        (
            r' --megatron_extra_kwargs "{\"rotary_base\": $B}"',
            r' --megatron_extra_kwargs "{\"rotary_base\": $B, \"qk_layernorm\": true}"',
        ),
    ],
)
def test_ms_swifts_extra_kwargs(before, after):
    launch = f"B=500\n{SWIFT}"
    assert (
        rewritten("run.sh", launch + before, {"qk_layernorm": True}, model=MODEL) == launch + after
    )


def test_ms_swifts_yaml_is_overridden_on_the_command():
    others, text = {"a.yaml": f"model: a/b\n{TP}: 4\nfp8_format: e4m3\n"}, "megatron sft a.yaml"
    assert rewritten("run.sh", text, {TP: 2}, others, model=MODEL) == f"{text} --{TP} 2"
    assert rewritten("run.sh", text, {"fp8": None}, others, model=MODEL) is Obstacle.OTHER_FILE
