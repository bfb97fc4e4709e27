"""A job as a training script holds it, and as its log prints it."""

import argparse

import pytest

from moeconf import Environment, validate
from tests.readers.helpers import check, codes, only_error
from tests.readers.oracle import TARGET, parsed_by_megatron

FLAGS = """
--num-layers 8 --hidden-size 1024 --num-attention-heads 16 --seq-length 2048 --micro-batch-size 1
--max-position-embeddings 2048 --position-embedding-type rope --swiglu --disable-bias-linear --bf16
--num-experts 12 --moe-aux-loss-coeff 0.01 --moe-layer-freq ([0]+[1]*7) --moe-grouped-gemm
--moe-ffn-hidden-size 512 --attention-dropout 0
--moe-token-dispatcher-type alltoall --attention-backend fused --use-distributed-optimizer
--use-precision-aware-optimizer --exp-avg-dtype bf16 --recompute-activations --recompute-modules mlp
--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 2 --global-batch-size 64
--group-query-attention --num-query-groups 4 --window-size 128,0 --expert-model-parallel-size 4
""".split()  # noqa: SIM905


def printed(args, prefix=""):
    rows = (f"{prefix}  {k} {'.' * (48 - len(k))} {v}" for k, v in sorted(vars(args).items()))
    return "\n".join(["using world size: 8 ...", "------ arguments ------", *rows, "> done ..."])


@pytest.fixture(scope="module")
def job(megatron):
    return parsed_by_megatron(FLAGS)


def test_a_list_of_flags():
    assert validate(FLAGS).values["num_moe_experts"] == 12
    assert only_error(validate(["train.py", *FLAGS[:-1], 8])).code == "MOE503"


def test_every_form_of_one_job_gives_the_same_config(job, tmp_path):
    parsed, validated, _ = job
    expected = validate(FLAGS, env=TARGET).values
    log = printed(validated)
    reports = [validate(parsed), validate(validated), check(tmp_path, log, "job.log")]
    for text in "\ufeff" + log.replace("\n", "\r\n"), printed(validated, "[rank0]: 0:"):
        reports.append(check(tmp_path, text, "pasted"))
    for report in reports:
        assert (report.diagnostics, report.complete) == ([], True)
        # `validate_args` writes out the shard counts that null stands for.
        differing = [name for name, value in report.values.items() if value != expected[name]]
        assert [name for name in differing if not name.endswith("_shards")] == []


def test_a_finding_points_at_its_row(job, tmp_path):
    log = printed(argparse.Namespace(**vars(job[1]) | {"num_experts": 10}))
    found = only_error(check(tmp_path, log, "job.log"))
    assert "expert_model_parallel_size ..." in log.splitlines()[found.location.line - 1]


def test_megatrons_own_config(job):
    assert validate(job[2]).config.ffn_hidden_size == job[2].ffn_hidden_size
    assert codes(validate(job[2], env=Environment(gpus=4)).errors) == ["PAR502"]


def test_an_excerpt_is_partial_and_assumes_nothing(tmp_path):
    rows = {"expert_model_parallel_size": 8, "moe_router_topk": 2, "tensor_model_parallel_size": 2}
    report = check(tmp_path, printed(argparse.Namespace(**rows)), "job.log", gpus=16)
    assert (report.diagnostics, report.complete) == ([], False)
    report = check(tmp_path, printed(argparse.Namespace(**rows, num_experts=12)), "job.log")
    assert codes(report.errors) == ["MOE503"]


@pytest.mark.parametrize("given", [argparse.Namespace(epochs_total=3), [1, 2], object()])
def test_other_objects_are_refused(given):
    assert only_error(validate(given)).code == "FIL003"
