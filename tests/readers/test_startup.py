"""Faults of the optimizer, DDP, the schedule and checkpoints, which stop a job as it starts."""

import dataclasses
import random
import shlex

import pytest

from moeconf import Environment, validate
from moeconf.config.versions import USUAL, closest
from moeconf.rules.command_line import checkpoints, gradients, schedule
from moeconf.rules.command_line.declare import EXAMPLE_FLAGS
from moeconf.rules.declare import EXAMPLE_BASE
from tests.fixes.formats import checked, fixed
from tests.readers.helpers import FLAG_RULES, check, codes
from tests.readers.oracle import TARGET
from tests.readers.startup import refusal

MOE = "--num-experts 8 --disable-bias-linear --swiglu"
SHARDED, INSTANCES = "--use-distributed-optimizer", "--num-distributed-optimizer-instances"
DECLARED = [
    value for module in (checkpoints, gradients, schedule) for value in vars(module).values()
]
RULES = [rule for rule in FLAG_RULES if rule in DECLARED and rule.severity == "error"]
NEED_A_PATH = {"ARG630", "ARG633"}
BEYOND_THE_ORACLE = {"ARG610", "ARG611", "ARG634", "ARG635", "ARG643"}
"""These need a data set, a checkpoint or Transformer Engine's tensors."""


def judged(folder, added, env=TARGET, **options):
    (path := folder / "flags.txt").write_text(f"{EXAMPLE_FLAGS} {added}")
    return validate(path, env=env, **options)


def started(added, env=TARGET):
    """Megatron's refusal, once a launcher has added a rate and a run length."""
    length = "" if "--train-" in added else "--train-iters 100"
    return refusal(shlex.split(f"{EXAMPLE_FLAGS} --lr 1e-3 {length} {added}"), env)


def with_fix(added, env):
    """The flags that are added to the example's, once the fix of their error is applied."""
    result = checked("flags.txt", f"{EXAMPLE_FLAGS} {added}", env=env)
    return fixed(result, result.report.errors[0]).removeprefix(EXAMPLE_FLAGS)


def target_of(rule):
    env = dataclasses.replace(TARGET, **rule.env)
    versions = TARGET.versions | env.versions | {"megatron-core": closest(rule.span.minors)}
    return dataclasses.replace(env, versions=versions)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.code)
def test_each_example_has_a_fix_unless_it_lacks_a_path(tmp_path, rule):
    (found,) = judged(tmp_path, rule.bad, target_of(rule)).errors
    assert (found.fix is None) == (rule.code in NEED_A_PATH)


@pytest.mark.parametrize(
    "rule",
    [rule for rule in RULES if USUAL in rule.span and rule.code not in BEYOND_THE_ORACLE],
    ids=lambda rule: rule.code,
)
def test_megatron_stops_at_each_example_and_starts_with_its_fix(megatron, tmp_path, rule):
    env = target_of(rule)
    assert (stop := started(rule.bad, env))
    if judged(tmp_path, rule.bad, env).errors[0].fix:
        # Muon itself is in a package that the tests lack.
        after = started(with_fix(rule.bad, env), env)
        assert after != stop if "--optimizer muon" in rule.bad else after is None, after


@pytest.mark.parametrize(
    ("added", "code", "said"),
    [
        (f"{SHARDED} --exp-avg-dtype bf16", "OPT501", "exp_avg_dtype can only be fp32"),
        ("--optimizer sgd --use-precision-aware-optimizer", "OPT502", "with adam"),
        ("--use-precision-aware-optimizer", "OPT503", "with distributed optimizer"),
        (f"{SHARDED} --optimizer sgd", "OPT504", "Only Adam"),
        ("--fp16 --optimizer muon", "OPT505", "with fp16"),
        (f"{INSTANCES} 2", "OPT508", "without DistOpt"),
        (f"{SHARDED} {INSTANCES} 3", "OPT510", "parallel_state"),
        (f"{MOE} --expert-model-parallel-size 8 {SHARDED} {INSTANCES} 2", "OPT511", "Expert data"),
        ("--calculate-per-token-loss --ddp-average-in-collective", "OPT513", "average in coll"),
        (
            "--use-tp-pp-dp-mapping --pipeline-model-parallel-size 2 "
            "--context-parallel-size 2 --bf16",
            "PAR520",
            "pp-last",
        ),
    ],
)
def test_megatron_stops_for_the_reason_of_each_rule_on_fields(
    megatron, tmp_path, added, code, said
):
    (found,) = judged(tmp_path, added).errors
    assert found.code == code
    assert said in started(added)
    assert judged(tmp_path, with_fix(added, TARGET)).ok


CHOICES = f"""
    {SHARDED}|{SHARDED}|{INSTANCES} 2|{INSTANCES} 4|--optimizer sgd|--use-precision-aware-optimizer
    --exp-avg-sq-dtype bf16|--main-params-dtype fp16|--ddp-average-in-collective
    --calculate-per-token-loss|--ddp-num-buckets 2|--ddp-bucket-size 1000
    --ddp-reduce-scatter-with-fp32-accumulation|--use-tp-pp-dp-mapping|--use-tp-pp-dp-mapping
    --pipeline-model-parallel-size 2|--pipeline-model-parallel-size 2
    --context-parallel-size 2 --bf16
    --expert-model-parallel-size 2|--expert-model-parallel-size 4|--lr-decay-style WSD
    --lr-decay-style constant|--lr-wsd-decay-iters 5|--lr-wsd-decay-samples 50|--lr-decay-iters 10
    --lr-decay-samples 80|--lr-warmup-iters 10|--lr-warmup-iters 100|--lr-warmup-samples 80
    --lr-warmup-fraction 0.5|--lr-warmup-fraction 1|--min-lr 1e-3|--min-lr 1e-2|--lr-warmup-init 1
    --start-weight-decay 0.01|--end-weight-decay 0.1|--weight-decay-incr-style cosine|--save out
    --save-interval 10|--save-retain-interval 25|--ckpt-format torch|--disable-gloo-process-groups
""".strip().replace("\n    ", "|")


def test_random_mixtures_get_megatrons_verdict(megatron, tmp_path):
    rng, verdicts = random.Random(0), []
    for _ in range(150):
        length = rng.choice(["--train-iters 100", "--train-samples 800"])
        added = " ".join(
            [MOE, length, "--lr 1e-3", *rng.sample(CHOICES.split("|"), rng.randint(2, 4))]
        )
        stop, report = started(added), judged(tmp_path, added)
        assert report.ok == (stop is None), (added, stop, report.errors)
        verdicts.append(report.ok)
    assert 20 < sum(verdicts) < 130


@pytest.mark.parametrize(
    "added",
    [
        "--lr-warmup-iters 2000 --min-lr 1e-4",
        "--lr-warmup-samples 2000 --lr-decay-style WSD --lr-wsd-decay-samples 100",
        "--train-iters 100 --lr-warmup-iters 2000 --lr-decay-iters 100000",
        "--skip-train --train-iters 1 --lr-warmup-iters 2000 --optimizer sgd " + SHARDED,
        "--train-iters $STEPS --lr $RATE --min-lr 1e-4 --lr-warmup-iters 2000",
    ],
)
def test_what_a_launcher_may_complete_is_no_fault(tmp_path, added):
    report = judged(tmp_path, added)
    assert report.diagnostics == []
    assert report.config is not None


@pytest.mark.parametrize(
    ("added", "minor", "expected"),
    [
        ("--save out", "0.21", []),
        ("--start-weight-decay 0.01", "0.20", ["ARG607"]),
        ("--start-weight-decay 0.01", "0.21", []),
        ("--optimizer lion --fp16", "0.18", ["OPT506"]),
    ],
)
def test_verdicts_follow_the_release(tmp_path, added, minor, expected):
    env = Environment(versions={"megatron-core": minor})
    assert codes(judged(tmp_path, added, env).errors) == expected


def test_a_schedule_in_the_wrong_unit_is_converted(tmp_path):
    added = "--global-batch-size 64 --train-iters 100 --lr-warmup-samples 640"
    (found,) = judged(tmp_path, added).errors
    assert found.fix == {"--lr-warmup-samples": False, "--lr-warmup-iters": 10}


@pytest.mark.parametrize(
    ("added", "expected"),
    [
        ("--train-iters 1 --lr-warmup-iters 50", []),
        ("--lr-warmup-samples 50 --lr-decay-samples 10", []),
        ("--load-main-params-from-ckpt", []),
        ("--lr-warmup-iters 50 --lr-decay-iters 10", ["ARG604"]),
        ("--min-lr 1e-5", ["ARG606"]),
    ],
)
def test_slime_works_out_its_own_run_length(tmp_path, added, expected):
    rollouts = "--num-rollout 100 --rollout-batch-size 8 --n-samples-per-prompt 8"
    script = f"python3 train.py --actor-num-nodes 1 {rollouts} {EXAMPLE_FLAGS} {added}\n"
    assert codes(check(tmp_path, script, "run.sh").errors) == expected


def test_a_setting_that_is_not_stated_is_not_assumed():
    values = EXAMPLE_BASE | {"exp_avg_dtype": "bf16", "num_distributed_optimizer_instances": 2}
    assert validate(values).diagnostics == []
    stated = values | {"use_precision_aware_optimizer": False, "use_distributed_optimizer": False}
    assert codes(validate(stated).errors) == ["OPT501", "OPT508"]
