"""Command lines for a fork or an older release, and what can be ignored on them."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest

from moeconf import ConfigError, Environment, MoEConfig, plan, validate
from moeconf.checking import check
from moeconf.cli import main
from moeconf.flags import declarations
from moeconf.flags.history import declarations_of
from moeconf.flags.misspelling import misspelt
from moeconf.readers.megatron.checkout import LaunchedCode
from moeconf.releases import DEFAULT, Basis
from moeconf.rules import all_rules
from moeconf.rules.command_line.declare import EXAMPLE_FLAGS
from moeconf.syntax.loader import Loader
from tests.readers.helpers import MOE, codes, write

JOB = (
    f"{EXAMPLE_FLAGS} --bf16 --swiglu --disable-bias-linear --num-experts 8 "
    "--moe-ffn-hidden-size 512"
)
NO_FEATURE = "--moe-router-topk 1"
NO_GRID = "--expert-model-parallel-size 3"
STARTS = "raise SystemExit('this file must never run')\n"


def script(folder, added, program="pretrain_gpt.py", before="", name="job.sh"):
    return write(folder, f"{before}\ntorchrun --nproc_per_node 8 {program} {JOB} {added}\n", name)


def checked(path, megatron=None, ignore=(), **env):
    versions = {"megatron-core": megatron} if megatron else None
    return check(path, env=Environment(versions=versions, **env), ignore=frozenset(ignore))


def launch(folder, added, megatron=None, ignore=(), program="pretrain_gpt.py", **env):
    return checked(script(folder, added, program), megatron, ignore, **env).report


def checkout(folder, minor, declares=""):
    write(folder, f"{STARTS}MAJOR = 0\nMINOR = {minor}\n", "megatron/core/package_info.py")
    parser = (
        f"{STARTS}def add(group):\n    group.add_argument('--lr', type=float)\n    {declares}\n"
    )
    write(folder, parser, "megatron/training/arguments.py")
    write(folder, STARTS, "pretrain_gpt.py")


OF_FORKS = [
    ("--use-mpi", "ARG002", "ARG002"),
    ("--moe-granularity 2", "ARG002", "ARG002"),
    ("--optimizer ademamix", "ARG004", "ARG003"),
    ("--optimizer adamw", "ARG004", "ARG003"),
    ("--position-embedding-type alibi", "ARG004", "ARG003"),
    ("--lr-decay-style quadratic", "ARG004", "ARG003"),
    ("--encoder-pipeline-model-parallel-size 0", "ARG011", "ARG002"),
]


@pytest.mark.parametrize(("added", "warning", "error"), OF_FORKS)
def test_what_a_fork_may_have_is_an_error_only_in_a_named_release(tmp_path, added, warning, error):
    report = launch(tmp_path, added)
    assert (codes(report.warnings), report.ok, report.complete) == ([warning], True, False)
    assert "Did you mean --" not in report.warnings[0].hint
    assert codes(launch(tmp_path, added, "0.20").errors) == [error]
    ignored = launch(tmp_path, added, "0.20", ignore=[error])
    assert (ignored.diagnostics, codes(ignored.ignored)) == ([], [error])


def test_a_choice_that_only_the_field_lists_may_be_a_forks_too(tmp_path):
    selective = "--recompute-granularity selective --recompute-modules"
    assert codes(launch(tmp_path, f"{selective} mlp my_block").diagnostics) == ["ARG004"]
    assert codes(launch(tmp_path, f"{selective} layernrom").errors) == ["CFG003"]


@pytest.mark.parametrize("field", ["normalization", "optimizer"])
def test_an_ignored_choice_leaves_its_field_unknown(tmp_path, field):
    report = launch(tmp_path, f"--{field} mine", "0.20", ignore=["ARG003"])
    assert (report.ok, report.complete, field in report.values) == (True, False, False)


@pytest.mark.parametrize(
    ("added", "megatron"),
    [
        ("--moe-my-router", None),
        ("--optimizer ademamix", None),
        ("--DDP-impl local", None),
        ("", "0.10"),
    ],
)
def test_evidence_softens_features_and_not_sizes(tmp_path, added, megatron):
    report = launch(tmp_path, f"{added} {NO_FEATURE}", megatron)
    assert (report.ok, report.complete) == (True, False)
    assert "only a warning, since" in report.warnings[-1].message
    assert codes(launch(tmp_path, f"{added} {NO_GRID}", megatron).errors) == ["MOE503"]


def test_memory_stays_an_error_on_a_fork_and_is_listed_if_ignored(tmp_path):
    added = f"--vocab-size 32000 --num-layers 4000 --moe-my-router {NO_FEATURE}"
    assert codes(launch(tmp_path, added, device="h100").errors) == ["MEM501"]
    report = launch(tmp_path, added, ignore=["MEM501"], device="h100")
    assert (report.ok, codes(report.ignored)) == (True, ["MEM501"])


@pytest.mark.parametrize(
    ("added", "sign", "code"),
    [
        ("--moe-layer-freq -1", "--use-mc2", "CFG004"),
        ("--num-experts 1", "--deepspeed", "RTR501"),
        ("--num-layers 9 --pipeline-model-parallel-size 2", "--num-layer-list 4,5", "PIP501"),
    ],
)
def test_what_forks_mean_otherwise_is_no_error_there(tmp_path, added, sign, code):
    assert codes(launch(tmp_path, added).errors) == [code]
    report = launch(tmp_path, f"{added} {sign}")
    assert (report.ok, report.complete) == (True, False)


def test_other_flags_of_a_fork_leave_the_split_of_layers_an_error(tmp_path):
    added = "--num-layers 9 --pipeline-model-parallel-size 2 --moe-layer-list 1,3"
    assert codes(launch(tmp_path, added).errors) == ["PIP501"]


@pytest.mark.parametrize(
    ("added", "megatron"),
    [("", None), ("--use-legacy-models", None), ("--moe-my-router", "0.18"), ("", "0.30")],
)
def test_without_evidence_or_with_a_named_release_errors_stay(tmp_path, added, megatron):
    assert "RTR001" in codes(launch(tmp_path, f"{added} {NO_FEATURE}", megatron).errors)


def test_ignoring_the_unknown_flags_completes_the_check_and_adds_no_error(tmp_path):
    report = launch(tmp_path, f"--moe-my-router {NO_FEATURE}", ignore=["ARG002"])
    assert (codes(report.warnings), report.ok, report.complete) == (["RTR001"], True, True)


def test_a_program_of_ones_own_may_add_flags_to_a_named_release(tmp_path):
    report = launch(tmp_path, f"--my-flag {NO_FEATURE}", "0.20", program="train.py")
    assert (codes(report.errors), codes(report.warnings)) == (["RTR001"], ["ARG002"])
    assert not report.complete


def test_a_fork_may_give_the_model_by_flags_of_its_own(tmp_path):
    path = write(tmp_path, "torchrun pretrain_gpt.py --seq-length 8 --model-size 7B", "job.sh")
    report = validate(path)
    assert report.ok
    assert "the architecture" in report.missing


@pytest.mark.parametrize(
    ("added", "release", "is_complete"),
    [
        ("--no-async-tensor-model-parallel-allreduce", "0.16", True),
        ("--async-strategy mcore", "0.19", True),
        ("--no-moe-grouped-gemm", "0.21", True),
        ("--encoder-tensor-model-parallel-size 0", "0.16", False),
    ],
)
def test_flags_are_judged_by_the_release_that_they_fit(tmp_path, added, release, is_complete):
    result = checked(script(tmp_path, added))
    assert (result.megatron, codes(result.report.diagnostics)) == (release, ["ARG011"])
    assert result.report.complete == is_complete


def test_flags_of_two_releases_are_a_sign_of_a_fork(tmp_path):
    report = launch(tmp_path, "--use-legacy-models --no-moe-grouped-gemm")
    assert (report.ok, report.complete) == (True, False)


def test_a_named_early_release_takes_its_own_flags(tmp_path):
    assert codes(launch(tmp_path, "--data-impl mmap", "0.2").diagnostics) == ["CFG013"]
    assert "ARG002" in codes(launch(tmp_path, "--data-impl mmap", "0.12").warnings)


def test_a_job_knows_whether_its_release_was_assumed(tmp_path):
    def basis(added, megatron=None):
        return checked(script(tmp_path, added), megatron).jobs_with({})[0].basis

    assert [basis(""), basis("--use-legacy-models")] == [Basis.USUAL, Basis.FITTED]
    assert Basis.USUAL.is_assumed
    assert Basis.FITTED.is_assumed
    checkout(tmp_path, 18)
    assert [basis(""), basis("", "0.20")] == [Basis.CHECKOUT, Basis.NAMED]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--tensor-model-paralel-size 2", "--tensor-model-parallel-size"),
        ("--sequence_parallel", "--sequence-parallel"),
        ("--moe-router-top-k 2", "--moe-router-topk"),
        ("--moe-router-topkk 2", "--moe-router-topk"),
        ("--meo-grouped-gemm", "--moe-grouped-gemm"),
        ("--use-distributed-optimiser", "--use-distributed-optimizer"),
        ("--num-query-group 2", "--num-query-groups"),
        ("--kv-channels64", "--kv-channels"),
        ("'--kv-channels 64'", "--kv-channels"),
        ("--qk-layernorm--add-qkv-bias", "--qk-layernorm"),
        ("--normalization rmsnorm", "RMSNorm"),
        ("--lr-decay-style cosnie", "cosine"),
    ],
)
def test_a_plain_misspelling_is_an_error_even_on_a_fork(tmp_path, typed, meant):
    (found,) = launch(tmp_path, f"{typed} --moe-my-router").errors
    assert found.hint == f"Did you mean {meant}?"


def test_a_digit_after_a_flag_that_takes_text_is_not_its_value(tmp_path):
    assert codes(launch(tmp_path, "--data-path2 more").diagnostics) == ["ARG002"]


def test_a_shortened_flag_is_a_misspelling_only_where_nothing_else_points_to_a_fork(tmp_path):
    assert codes(launch(tmp_path, "--tensor-parallel-size 2").errors) == ["ARG001"]
    assert launch(tmp_path, "--tensor-parallel-size 2 --deepspeed").ok


@pytest.mark.parametrize(
    "flag",
    [
        "--use-mpi",
        "--use-mpu",
        "--fp6-format",
        "--adam-beta3",
        "--moe-router-topp",
        "--geglu",
        "--use-flash-attn-v2",
        "--moe-expert-parallel-size",
        "--moe-loss-coeff",
        "--decoder-num-layer-list",
    ],
)
def test_a_forks_flag_that_resembles_one_of_megatrons_is_no_misspelling(flag):
    assert misspelt(flag, list(DEFAULT.flags.flags)) is None


def test_the_checkout_gives_the_release_and_a_clean_script_parses_none_of_it(tmp_path, monkeypatch):
    checkout(tmp_path, 18)
    monkeypatch.setattr(declarations, "parse_module", None)
    result = checked(script(tmp_path, "", name="scripts/moe/job.sh"))
    assert (result.megatron, result.report.diagnostics, result.report.complete) == (
        "0.18",
        [],
        True,
    )
    assert list(result.sources) == [result.path]


@pytest.mark.parametrize(
    ("place", "program", "before"),
    [
        ("Megatron-LM", "pretrain_gpt.py", ""),
        ("code/mlm", "code/mlm/pretrain_gpt.py", ""),
        ("code/mlm", "pretrain_gpt.py", "cd code/mlm"),
        ("backends/old", "train.py", "export PYTHONPATH=backends/old:/nowhere"),
        (".", "$MEGATRON/pretrain_gpt.py", ""),
    ],
)
def test_where_a_checkout_is_found(tmp_path, place, program, before):
    checkout(tmp_path / place, 17)
    assert checked(script(tmp_path, "", program, before)).megatron == "0.17"


def test_a_checkout_outside_the_scripts_repository_is_not_its(tmp_path):
    checkout(tmp_path, 17)
    (tmp_path / "jobs/.git").mkdir(parents=True)
    assert checked(script(tmp_path / "jobs", "")).megatron == "0.20"


def test_an_early_checkout_is_evidence(tmp_path):
    checkout(tmp_path, 12)
    report = launch(tmp_path, NO_FEATURE)
    assert (codes(report.warnings), report.ok, report.complete) == (
        ["CFG013", "RTR001"],
        True,
        False,
    )


DECLARED = (
    "group.add_argument('--num-expert', type=int); "
    "group.add_argument('--pool-mode', choices=['shared', 'private']); "
    "group.add_argument('--optimizer', choices=['adam', 'adan'])"
)


@pytest.mark.parametrize("megatron", [None, "0.18"])
@pytest.mark.parametrize("added", ["--num-expert 2", "--pool-mode shared", "--optimizer adan"])
def test_what_the_checkout_declares_is_no_finding(tmp_path, added, megatron):
    checkout(tmp_path, 18, DECLARED)
    result = checked(script(tmp_path, added), megatron)
    assert (result.report.diagnostics, result.report.complete) == ([], False)
    assert any("arguments.py" in note and added.split()[0] in note for note in result.notes)


@pytest.mark.parametrize(
    ("added", "errors", "warnings"),
    [
        ("--pool-mdoe shared", ["ARG001"], []),
        ("--pool-mode shraed", ["ARG003"], []),
        ("--pool-mode other", [], ["ARG004"]),
        ("--unheard-of", [], ["ARG002"]),
        ("--mtp-detach-heads", ["ARG002"], []),
    ],
)
def test_what_the_checkout_does_not_declare(tmp_path, added, errors, warnings):
    checkout(tmp_path, 18, DECLARED)
    report = launch(tmp_path, added)
    assert (codes(report.errors), codes(report.warnings)) == (errors, warnings)


def test_a_field_of_a_checkouts_config_class_is_a_flag(tmp_path):
    imports = "from megatron.core.transformer.transformer_config import TransformerConfig"
    factory = "ArgumentGroupFactory(TransformerConfig, exclude=['hidden_away'])"
    checkout(tmp_path, 18, f"{imports}; {factory}")
    fields = "    pool_size: int = 1\n    pool_bias: bool = True\n    hidden_away: int = 1\n"
    config = f"{STARTS}class TransformerConfig:\n{fields}"
    write(tmp_path, config, "megatron/core/transformer/transformer_config.py")
    (found,) = launch(tmp_path, "--pool-size 2 --no-pool-bias --hidden-away 2").diagnostics
    assert found.fields == ("--hidden-away",)


def test_a_program_and_its_modules_declare_flags_and_add_choices(tmp_path):
    write(tmp_path, f"{STARTS}from patch.arguments import extra\n", "examples/train.py")
    patch = """
def extra(parser):
    add_if_absent(parser, "--use-legacy-models", action="store_true")
    for action in parser._actions:
        if "--optimizer" in action.option_strings:
            action.choices.append("hybridadam")
"""
    write(tmp_path, STARTS + patch, "patch/arguments.py")
    added = "--use-legacy-models --optimizer hybridadam"
    result = checked(script(tmp_path, added, "train.py", name="examples/job.sh"))
    assert (result.megatron, result.report.diagnostics) == ("0.20", [])


@pytest.mark.parametrize(
    "content", ["def (", "print 'old'", "(" * 5000, b"\xff\xfe\0", "#" * 2**22]
)
def test_source_that_cannot_be_read_declares_nothing(tmp_path, content):
    checkout(tmp_path, 20)
    write(tmp_path, content, "megatron/training/arguments.py")
    assert codes(launch(tmp_path, "--pool-size 2").diagnostics) == ["ARG002"]


def test_a_checkout_is_read_through_the_loader(tmp_path):
    checkout(tmp_path, 18)
    unsaved = {str(tmp_path / "megatron/core/package_info.py"): "MAJOR = 0\nMINOR = 17\n"}
    assert check(script(tmp_path, ""), loader=Loader(unsaved)).megatron == "0.17"


@pytest.mark.skipif(find_spec("megatron") is None, reason="needs megatron-core")
def test_reading_megatrons_source_finds_the_flags_of_its_real_parser():
    from moeconf.jobs import open_file

    top = Path(next(iter(find_spec("megatron").submodule_search_locations))).parent
    file = open_file({"num_layers": 1}, Environment(), {}, Loader())
    code = LaunchedCode(file._replace(path=str(top / "job.sh")), None)
    real = DEFAULT.flags.flags
    assert code.checkout.version == "0.20"
    assert all(name.startswith("--kitchen") for name in code.declared.keys() - real.keys())
    built_by_code = {name for name in real if name.startswith("--triton-autotune")}
    for name in real.keys() - built_by_code:
        found = code.declared[name][0]
        assert (found.flag.kind is None) == (real[name].kind is None), name
        if found.flag.choices:
            assert set(found.flag.choices) == set(real[name].choices), name


def test_the_early_releases_join_the_modelled_ones():
    assert list(declarations_of("--data-impl")) == ["0.0", "0.1", "0.2"]
    assert list(declarations_of("--no-async-tensor-model-parallel-allreduce"))[-2:] == [
        "0.15",
        "0.16",
    ]


@pytest.mark.parametrize(
    ("program", "added", "errors"),
    [
        ("sft_converted.py", "", ["MOE505"]),
        ("convert.py", "--lr 1e-4 --train-iters 10", ["MOE505"]),
        ("train_and_evaluate.py", "", ["MOE505"]),
        ("run_text_generation.py", "", []),
    ],
)
def test_a_programs_name_alone_turns_no_rule_off(tmp_path, program, added, errors):
    added += " --tensor-model-parallel-size 2"
    assert codes(launch(tmp_path, added, program=program).errors) == errors


def test_another_programs_flags_are_not_megatrons(tmp_path):
    result = checked(script(tmp_path, "--batch_size 16", "-m lm_eval"))
    assert (result.report.diagnostics, result.report.complete) == ([], False)
    assert "taken as flags of lm_eval, and not checked: --batch_size" in result.notes


@pytest.mark.parametrize(
    ("added", "megatron", "found"),
    [
        ("--global-batch-size 64 --rampup-batch-size 4 4 1000", "0.17", "error BAT505"),
        ("--global-batch-size 64 --rampup-batch-size 8 4 1000", "0.17", "error BAT505"),
        ("--global-batch-size 64 --rampup-batch-size 8 16 1000", "0.17", "error BAT505"),
        ("--global-batch-size 64 --rampup-batch-size 4 4 1000 --load a", "0.17", "warning BAT505"),
        ("--global-batch-size 64 --rampup-batch-size 8 8 1000", "0.17", ""),
        ("--global-batch-size 64 --rampup-batch-size 4 4 1000", "0.20", ""),
        ("--step-batch-size-schedule '0:4 1B:64'", None, "error BAT506"),
        ("--step-batch-size-schedule '0:8 1B:60' --load a", None, "error BAT506"),
        ("--step-batch-size-schedule '0:4 1B:64' --load a", None, "warning BAT506"),
        ("--step-batch-size-schedule '0:8,1B:1K'", None, ""),
    ],
)
def test_every_batch_of_a_ramp_or_a_schedule_must_split(tmp_path, added, megatron, found):
    report = launch(tmp_path, f"{added} --train-samples 100000", megatron)
    assert " ".join(f"{each.severity} {each.code}" for each in report.diagnostics) == found


def test_the_verdict_lists_the_errors_that_were_ignored(tmp_path, capsys):
    command = ["validate", str(script(tmp_path, NO_FEATURE)), "--ignore", "RTR001,PAR501"]
    assert main([*command, "--verbose"]) == 0
    text = capsys.readouterr().out
    assert "ok, with RTR001 ignored" in text
    assert "ignored error RTR001: moe_router_topk=1" in text
    assert main([*command, "--format", "json"]) == 0
    (result,) = json.loads(capsys.readouterr().out)["files"]
    assert (result["diagnostics"], [each["code"] for each in result["ignored"]]) == ([], ["RTR001"])


def test_python_ignores_through_ignored_rules(tmp_path):
    report = validate(script(tmp_path, NO_FEATURE), overrides={"ignored_rules": ["RTR001"]})
    assert (report.diagnostics, codes(report.ignored), report.complete) == ([], ["RTR001"], True)


@pytest.mark.parametrize(
    ("added", "code"),
    [
        ("--kv-channels many", "ARG003"),
        ("--tensor-model-parallel-size 0", "CFG004"),
        ("\\ \n--swiglu", "SHL001"),
    ],
)
def test_errors_of_reading_and_of_type_can_be_neither_ignored_nor_softened(tmp_path, added, code):
    result = checked(script(tmp_path, f"--moe-my-router {added}"), ignore=[code])
    assert code in codes(result.report.errors)
    assert f"{code} cannot be ignored: errors of reading and of type never can" in result.notes


def test_a_flat_config_stays_strict(tmp_path):
    path = write(tmp_path, f"{MOE}moe_router_topk: 1\n")
    assert codes(checked(path, "0.10", ignore=["RTR001"]).report.errors) == ["RTR001"]
    with pytest.raises(ConfigError):
        MoEConfig(
            num_layers=2,
            hidden_size=64,
            num_attention_heads=2,
            num_moe_experts=4,
            moe_router_topk=1,
            ignored_rules=["RTR001"],
        )


def test_a_plan_for_a_fork_tolerates_the_files_own_doubts(tmp_path):
    added = f"--moe-my-router {NO_FEATURE} --vocab-size 32000 --global-batch-size 64"
    assert plan(script(tmp_path, added), Environment(gpus=8, device="h100"), top=1)["layouts"]


def test_only_rules_that_read_or_type_are_about_input():
    for rule in all_rules().values():
        if rule.about == "input":
            assert rule.origin == "schema", rule.code
    topics = {code: all_rules()[code].about for code in ("MEM501", "MOE503", "RTR001", "SLM004")}
    assert topics == {
        "MEM501": "sizes",
        "MOE503": "sizes",
        "RTR001": "feature",
        "SLM004": "feature",
    }
