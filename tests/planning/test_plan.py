import dataclasses
import itertools
import json
from collections import Counter

import pytest
import yaml

from moeconf import ConfigError, Environment, explain, load, plan, validate
from moeconf.checking import check
from moeconf.cli import main
from moeconf.config.catalog import ARCHITECTURE
from moeconf.config.subject import Subject
from moeconf.devices import DEVICES
from moeconf.flags.writing import as_flags
from moeconf.model.memory import estimate
from moeconf.planning.concessions import OFFLOADED_SHARES
from moeconf.planning.hardware import SHEETS, rates_of
from moeconf.planning.job import PlannedJob
from moeconf.planning.layouts import Layout, layout_of
from moeconf.planning.search import ABOUT_AS_QUICK, family
from moeconf.planning.space import SearchSpace
from moeconf.planning.step_time import StepTime
from moeconf.releases import DEFAULT
from scripts.compare_throughput import estimated
from tests.readers.helpers import FILES, QWEN3_MOE, write
from tests.readers.oracle import TARGET
from tests.readers.test_writing_flags import round_trip

JOB = {"seq_length": 2048, "global_batch_size": 48}
EP, PP = "expert_model_parallel_size", "pipeline_model_parallel_size"


def small(memory_gib=80, gpus=4):
    return Environment(gpus, "h100", memory_gib=memory_gib)


@pytest.fixture
def run(capsys):
    def run(*words):
        status = main(["plan", *map(str, words)])
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize("release", ["0.16", "0.18", "0.21"])
def test_every_layout_starts_and_fits_and_keeps_the_job(release):
    env = Environment(6, "h100", {"megatron-core": release}, memory_gib=6)
    found, before = plan(QWEN3_MOE, env, JOB), validate(QWEN3_MOE, env=env, overrides=JOB).values
    seconds = [layout["step_seconds"] for layout in found["layouts"]]
    assert len(seconds) == 5
    assert all(each <= ABOUT_AS_QUICK * min(seconds[rank:]) for rank, each in enumerate(seconds))
    for layout in found["layouts"]:
        report = validate(QWEN3_MOE, env=env, overrides=layout["overrides"])
        assert (report.errors, report.complete) == ([], True)
        assert "MEM501" not in [warning.code for warning in report.warnings]
        assert layout["peak"] == estimate(Subject.resolved(report.values, env), env.gpus).peak
        for name in {*ARCHITECTURE, *JOB, "params_dtype", "fp8"} & before.keys():
            assert report.values[name] == before[name], name


@pytest.mark.parametrize(
    ("memory_gib", "edit"),
    [(80, {}), (6, {}), (8, {"moe_token_dispatcher_type": "flex", "mtp_num_layers": 1})],
)
def test_pruning_loses_nothing(memory_gib, edit, monkeypatch):
    env = small(memory_gib, gpus=4 if memory_gib == 80 else 2)
    job = PlannedJob(check(QWEN3_MOE, None, env, JOB | edit), (), frozenset())
    space = SearchSpace(job.alone, layout_of(job.alone, {}), (), 8)
    time, best = StepTime(job.alone, rates_of(env), env.gpus), {}

    def fits(layout):
        memory = job.launched(layout, env.gpus).memory
        return memory and memory.verdict == "fits"

    for sizes in space.sizes(env.gpus, Counter()):
        splits, batches = space.splits(sizes.pp, time.tail), space.micro_batches(sizes, env.gpus)
        choices = itertools.product(splits, batches, space.recomputes)
        for layout in (Layout(sizes, *choice) for choice in choices):
            known = best.get(family(sizes), 1e9)
            variants = [layout._replace(offloaded=share) for share in OFFLOADED_SHARES]
            quicker = [variant for variant in variants if time.seconds(variant) < known]
            if quicker and fits(quicker[-1]):
                best[family(sizes)] = time.seconds(next(filter(fits, quicker)))
    monkeypatch.setattr("moeconf.planning.search.ABOUT_AS_QUICK", 1)
    found = plan(QWEN3_MOE, env, JOB | edit, top=1000)["layouts"]
    assert [layout["step_seconds"] for layout in found] == pytest.approx(sorted(best.values()))


def test_a_field_can_be_kept():
    kept = {PP: 2, "recompute_granularity": "full"}
    job = JOB | kept | {"recompute_method": "uniform", "recompute_num_layers": 1}
    for layout in plan(QWEN3_MOE, small(), job, keep=list(kept))["layouts"]:
        assert validate(QWEN3_MOE, overrides=layout["overrides"]).values.items() >= kept.items()


def test_what_the_file_states_stays():
    job = JOB | {"moe_token_dispatcher_type": "allgather", "use_distributed_optimizer": False}
    config = load(QWEN3_MOE, overrides=plan(QWEN3_MOE, small(), job)["layouts"][0]["overrides"])
    assert (config.moe_token_dispatcher_type, config.use_distributed_optimizer) == (
        "allgather",
        False,
    )
    assert (config.moe_grouped_gemm, config.moe_router_dtype) == (True, "fp32")


@pytest.mark.parametrize(
    "stated",
    [
        {"moe_router_dtype": None, "bias_activation_fusion": False},
        {"use_precision_aware_optimizer": False},
        {"overlap_p2p_comm": False, "batch_p2p_comm": True, "cp_comm_type": "p2p"},
    ],
    ids=str,
)
def test_a_stated_default_stays_too(stated):
    job = JOB | stated | {"window_size": [127, 0]}
    layouts = plan(QWEN3_MOE, small(6), job, top=30)["layouts"]
    assert layouts
    for layout in layouts:
        assert layout["overrides"].items() >= stated.items()


@pytest.mark.parametrize(
    ("name", "release", "gpus", "edit"),
    [
        ("gpt_oss", "0.16", 16, {PP: 2}),
        ("deepseek_v2", "0.17", 16, {PP: 4, "seq_length": 32768}),
    ],
)
def test_the_flags_for_a_bare_model_have_the_planned_peak(run, tmp_path, name, release, gpus, edit):
    model = FILES / f"huggingface/{name}.json"
    env, job = Environment(gpus, "h100", {"megatron-core": release}), JOB | edit
    options = [f"--set={key}={value}" for key, value in job.items()]
    options += ["--gpus", gpus, "--device=h100", "--megatron", release, "--keep", PP, "--top=1"]
    (best,) = json.loads(run(model, *options, "--format=json")[1])["layouts"]
    _, out, err = run(model, *options)
    script = write(tmp_path, f"python pretrain_gpt.py {out}", "a.sh")
    assert explain(script, env=env)["memory"]["peak"] == best["peak"]
    assert validate(script, env=env).values["position_embedding_type"] == "rope"
    assert ("gives position_embedding_type: yarn" in err) == (name == "gpt_oss")


def test_nothing_is_offloaded_where_that_gains_nothing():
    def offloads(memory_gib):
        layouts = plan(QWEN3_MOE, small(memory_gib, gpus=1), JOB)["layouts"]
        return {layout["overrides"].get("optimizer_cpu_offload", False) for layout in layouts}

    assert (offloads(80), offloads(7)) == ({False}, {True})


def test_when_nothing_fits(run, tmp_path):
    path = write(tmp_path, QWEN3_MOE, "config.json")
    options = [
        "--device",
        "h100",
        "--device-memory",
        4.5,
        *(f"--set={k}={v}" for k, v in JOB.items()),
    ]
    status, out, _ = run(path, "--gpus", 1, *options, "--format", "json")
    found = json.loads(out)
    assert (status, found["layouts"]) == (1, [])
    assert "4.5 GiB" in found["obstacle"]
    fewest = found["smallest_gpus"]
    assert f"has {fewest} GPUs" in run(path, "--gpus", fewest - 1, *options)[2]
    assert run(path, "--gpus", fewest, *options)[0] == 0


def test_when_no_number_of_gpus_would_do():
    found = plan(QWEN3_MOE, small(memory_gib=2.1), JOB)
    assert (found["layouts"], found["smallest_gpus"]) == ([], None)


def test_the_files_own_layout_is_shown_and_the_best_can_be_pasted(run, tmp_path):
    path = "configs/qwen3-30b-a3b.yaml"
    status, out, err = run(path, "--gpus", 16, "--device", "h100", "--top", 1)
    assert (status, "\nyours " in err) == (0, True)
    with open(path) as file:
        before, changes = yaml.safe_load(file), yaml.safe_load(out)
    assert len(changes) == len(out.splitlines())
    assert changes.keys().isdisjoint(["tensor_model_parallel_size", "expert_tensor_parallel_size"])
    assert all(before.get(name, ...) != value for name, value in changes.items())
    assert validate(before | changes, env=Environment(16, "h100")).diagnostics == []


def test_a_command_line_gets_flags_and_needs_no_valid_layout(run, tmp_path):
    flags = as_flags(
        load(QWEN3_MOE, overrides=JOB | {"micro_batch_size": 1}).to_dict(), DEFAULT.flags
    )
    path = write(
        tmp_path,
        f"torchrun --nproc_per_node 4 a.py {flags.text()} --{EP.replace('_', '-')} 7",
        "a.sh",
    )
    status, out, err = run(path, "--device", "h100")
    assert (status, "does not start: MOE503" in err) == (0, True)
    assert all(line.count("--") == 1 for line in out.splitlines())
    pasted = write(tmp_path, f"python a.py {flags.text()} {out}", "b.sh")
    assert validate(pasted, env=small()).errors == []


@pytest.mark.parametrize(
    ("env", "overrides", "keep", "words"),
    [
        (Environment(4), JOB, [], "model of the GPU"),
        (small(), {}, [], "seq_length, global_batch_size"),
        (small(), JOB | {"moe_router_topk": 99}, [], "RTR501"),
        (small(), JOB | {"hidden_size": "wide"}, [], "CFG002"),
        (small(), JOB | {"num_layers": 100_000}, [], "at most 1,024"),
        (small(), JOB | {"mtp_num_layers": 2000}, [], "2,012 layers"),
        (small(), JOB, ["micro_batch"], "Did you mean micro_batch_size"),
    ],
)
def test_what_no_layout_mends_is_an_error(env, overrides, keep, words):
    with pytest.raises(ConfigError, match=words):
        plan(QWEN3_MOE, env, overrides, keep=keep)


def test_slow_links_between_nodes_count():
    def seconds(**links):
        env = Environment(4, "h100", **links)
        return plan(QWEN3_MOE, env, JOB | {EP: 4}, top=1, keep=[EP])["layouts"][0]["step_seconds"]

    assert seconds() < seconds(gpus_per_node=2) < seconds(gpus_per_node=2, network_link=5)


def test_every_known_gpu_has_rates():
    assert SHEETS.keys() == {name for name, device in DEVICES.items() if device.memory_gib}


def test_published_comparisons_are_ranked_as_they_were_measured():
    """Qwen3-235B-A22B on 256 H100s, from the README of yanring/Megatron-MoE-ModelZoo."""
    row = {"model": "Qwen3-235B-A22B", "gpu": "H100", "gpus": 256, "precision": "BF16", "etp": 1}
    row |= {"seq_len": 4096, "gbs": 2048, "mbs": 1, "dispatcher": "DeepEP", "notes": ""}
    row |= {"tp": 4, "cp": 1, "pp": 8, "vpp": 4, "ep": 8, "recompute": []}
    deep = {"tp": 2, "pp": 32, "vpp": 3, "dispatcher": "alltoall", "recompute": ["moe_act"]}
    sharded = {"tp": 2, "pp": 1, "vpp": 1, "mbs": 4, "recompute": "full", "notes": "FSDP"}
    long = {"gbs": 256, "recompute": ["layernorm", "moe"]}
    longer = [long | {"seq_len": 16384 * cp, "cp": cp} for cp in (1, 2, 4, 8)]
    for series in [{}, deep, sharded], longer:
        rates = [estimated(row | edit)[1] for edit in series]
        assert rates == sorted(rates)


FIRST_CHOICES = {
    "deepseek-v2-lite": (8, 16, 24),
    "deepseek-v3": (512, 768, 2048),
    "gpt-oss-20b": (8, 16, 24),
    "mixtral-8x7b": (32, 48, 64),
    "qwen3-235b-a22b": (128, 192, 256),
    "qwen3-30b-a3b": (16, 24, 32),
}


@pytest.mark.parametrize("name", FIRST_CHOICES)
def test_megatron_takes_the_flags_of_the_first_choice(name, megatron):
    for gpus in FIRST_CHOICES[name]:
        path, env = f"configs/{name}.yaml", dataclasses.replace(TARGET, gpus=gpus)
        (best,) = plan(path, env, top=1)["layouts"]
        inexpressible, differing = round_trip(path, "0.20", best["overrides"], env)
        assert (inexpressible.keys() - {"beta_fast", "beta_slow"}, differing) == (set(), {}), gpus
