"""Whole jobs, as the toy trainer declares them."""

import pytest

from moeconf import Environment, explain, plan, validate
from moeconf.checking import check
from moeconf.cli import main
from moeconf.model.phases import Held, Length, MicroBatch, Pass, Phase, Run, Vision
from moeconf.readers.huggingface.vision import tower_parameters
from moeconf.sizing.whole import Sizing
from tests.memory.test_verdict import CONFIGS, GIB, MIXTRAL
from tests.readers.helpers import QWEN3_MOE

VOCABULARY = 131072
FIELDS = {"vocab_size": VOCABULARY, "bf16": True, "params_dtype": "bfloat16"}
FIELDS |= {"micro_batch_size": 1, "seq_length": 4096, "global_batch_size": 64}
H100 = Environment(device="h100")


def explained(job, env=H100, **settings):
    found = explain(job, env=env, overrides=FIELDS | settings)
    return found | {phase["name"]: phase for phase in found["phases"]}


def term(place, name):
    return sum(each["bytes"] for each in place["terms"] if each["name"] == name)


def test_each_phase_is_the_sum_of_its_terms(job):
    found = explained(job)
    names = [phase["name"] for phase in found["phases"]]
    assert names == ["rollout", "reference", "train", "weight_sync"]
    for place in (*found["phases"], found["host"]):
        assert sum(each["bytes"] for each in place["terms"]) == pytest.approx(place["peak"], abs=50)
    assert found["memory"]["peak"] == found["train"]["peak"]
    assert found["memory"]["verdict"] == "fits"


def test_a_pass_has_its_own_budget_and_loss(job):
    def logits(**settings):
        return term(explained(job, **settings)["reference"], "logits") / (4 * VOCABULARY)

    assert logits() == pytest.approx(3 * 8192, rel=0.02)
    assert logits(chunk=1024) == pytest.approx(8192 + 2 * 1024, rel=0.02)
    assert logits(answer=15360) == pytest.approx(3 * 16384, rel=0.02)  # it runs alone and uncut


def test_the_engine_takes_its_share_beside_what_the_trainer_leaves(job):
    found = explained(job)["rollout"]
    engine = sum(term(found, f"engine's {name}") for name in ("weights", "activations", "cache"))
    assert engine == pytest.approx(40 * GIB)
    one_sequence = 4096 * 8 * 2 * 4096 * 2 / 8
    assert found["sequences"] == term(found, "engine's cache") // one_sequence


def test_offloading_moves_state_to_the_host(job):
    before, after = explained(job), explained(job, park=1)
    moved = before["rollout"]["peak"] - after["rollout"]["peak"]
    gained = after["host"]["peak"] - before["host"]["peak"]
    rounding = term(after["host"], "rounding of pinned memory")
    assert min(moved, rounding) > GIB
    assert gained == pytest.approx(8 * moved + rounding)


def test_validate_names_the_phase_and_what_lowers_it(job):
    overrides = FIELDS | {"budget": 32768}
    (found,) = validate(job, env=H100, overrides=overrides).diagnostics
    assert (found.code, found.severity) == ("MEM501", "warning")  # a budget is only a cap
    assert found.message.startswith("in the reference phase")
    assert found.hint.startswith("These settings lower it: budget, chunk.")
    assert explained(job, **overrides | found.fix)["memory"]["verdict"] == "fits"
    assert explained(job, budget=32768)["memory"]["fits"] is True  # that is about training


def test_each_piece_of_advice_lowers_its_phase(job):
    full = {"budget": 32768, "share": 68}
    before = explained(job, **full)
    advice = before["memory"]["advice"]
    assert {"reference", "rollout"} <= {change["phase"] for change in advice}
    for change in advice:
        after, phase = explained(job, **full | change["overrides"]), change["phase"]
        assert before[phase]["peak"] - after[phase]["peak"] == change["saves"] > 0
        assert after["memory"]["verdict"] == change["verdict"]
        assert "bias_activation_fusion" not in change["overrides"]
    assert "fits" in [change["verdict"] for change in advice]


def test_a_setting_that_was_not_read_leaves_no_upper_bound(job):
    job.write_text(job.read_text().replace("  budget: 8192\n", ""))
    assert list(validate(job, env=H100, overrides=FIELDS).missing) == ["budget (for the memory)"]


def test_the_planner_pulls_only_the_levers_that_it_needs(job):
    sizes = ["tensor_model_parallel_size", "pipeline_model_parallel_size"]

    def best(**settings):
        found = plan(job, H100, FIELDS | settings, keep=sizes, top=1)
        (layout,) = found["layouts"]
        after = explained(job, **layout["overrides"])
        assert (after["memory"]["verdict"], after["memory"]["peak"]) == ("fits", layout["peak"])
        return {key: layout["overrides"].get(key) for key in ("budget", "park", "chunk")}

    assert best() == {"budget": None, "park": None, "chunk": None}
    assert best(budget=65536) == {"budget": 16384, "park": None, "chunk": None}
    assert best(share=68)["park"] == 1


def test_explain_draws_the_phases_and_the_host(job, capsys):
    options = [f"--set={name}={value}" for name, value in FIELDS.items()]
    assert main(["explain", str(job), "--device=h100", "--host-memory=512", *options]) == 0
    bars = [line.split()[0] for line in capsys.readouterr().out.splitlines() if ".|" in line]
    assert bars == ["0", "rollout", "reference", "train", "weight_sync", "host"]


def variant(**declared):
    """Mixtral, as a trainer with this run would train it."""
    plain = check(MIXTRAL, env=Environment(32, "h100")).sizing()
    return plain, Sizing(plain.run._replace(**declared), plain.models)


def trained_on(batch):
    phase = Phase("train", (Held("actor"),), Pass(trains=True, batch=batch))
    return variant(**Run((phase,))._asdict())[1]


def test_pairs_double_the_micro_batch():
    one, two = (trained_on(MicroBatch(pairs=pairs)).training().fullest for pairs in (False, True))
    assert two.size_of("activations") == pytest.approx(2 * one.size_of("activations"))


def test_only_lengths_that_are_no_caps_are_certain():
    capped, padded = (trained_on(MicroBatch((Length("n", 4096, cap),))) for cap in (True, False))
    assert capped.peak("low") == padded.peak("low") == padded.peak("certain")
    assert capped.peak("certain") < 5 * GIB


def test_a_length_without_a_limit():
    endless, assumed = (trained_on(MicroBatch((Length("n", None, True, n),))) for n in (None, 4096))
    assert (endless.verdict, [cause.name for cause in endless.causes()]) == (None, ["n"])
    assert assumed.verdict == "fits"


def test_a_vision_tower_is_on_the_first_stage():
    for trained, size in ((False, 2), (True, 2 + 4 + 12 / 8)):
        plain, seeing = variant(vision=Vision(trained, parameters=10**9))
        pairs = zip(plain.training().gpus, seeing.training().gpus, strict=True)
        assert [b.peak - a.peak for a, b in pairs] == pytest.approx([size * 1e9, 0, 0, 0], abs=9)


def test_the_size_of_a_tower_comes_from_the_models_config():
    qwen = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304}
    qwen |= {"spatial_merge_size": 2, "out_hidden_size": 2048}
    layers, merger = 27 * 1152 * (4 * 1152 + 2 * 4304), 4608 * (4608 + 2048)
    assert tower_parameters({"vision_config": qwen}) == layers + merger
    assert tower_parameters({"thinker_config": {"vision_config": {"depth": "many"}}}) == 0
    assert tower_parameters({}) is None


OFFLOADED = {"optimizer_cpu_offload": True, "use_precision_aware_optimizer": True}


def test_pre_training_with_an_offloaded_optimizer():
    found = explain(MIXTRAL, env=Environment(32), overrides=OFFLOADED)
    assert [phase["name"] for phase in found["phases"]] == ["train"]
    a_nodes_share = 16 * found["parameters"]["total"] / 4
    assert term(found["host"], "offloaded optimizer") == pytest.approx(a_nodes_share, rel=0.01)
    for size, expected in ((64, ["error"]), (200, ["warning"]), (512, [])):
        report = validate(MIXTRAL, env=Environment(32, host_memory=size), overrides=OFFLOADED)
        assert [each.severity for each in report.diagnostics if each.code == "MEM502"] == expected
        assert report.complete


def test_a_job_that_saves_stages_its_checkpoint_on_the_host():
    flags = """--num-layers 8 --hidden-size 1024 --num-attention-heads 8 --seq-length 512 --bf16
        --max-position-embeddings 512 --micro-batch-size 1 --vocab-size 32000 --save out
        --save-interval 10 --use-distributed-optimizer""".split()  # noqa: SIM905
    found = explain(flags, env=Environment(8))
    assert [phase["name"] for phase in found["phases"]] == ["train", "save"]
    whole = 14 * found["parameters"]["total"]
    assert term(found["host"], "checkpoint") == pytest.approx(whole, rel=0.01)


@pytest.mark.parametrize(
    ("launcher", "gpus"),
    [
        ("torchrun --nnodes 4 --nproc_per_node 2", 2),
        ("srun -N 2 --gpus-per-node 4 --ntasks-per-node 4 python", 4),
        ("mpirun -np 16 python", 8),
    ],
)
def test_the_launcher_says_how_many_gpus_share_a_host(tmp_path, launcher, gpus):
    flags = "--num-layers 2 --hidden-size 64 --num-attention-heads 4"
    (tmp_path / "job.sh").write_text(f"{launcher} pretrain_gpt.py {flags}\n")
    assert explain(tmp_path / "job.sh")["host"]["gpus"] == gpus


def test_a_bridge_job_that_saves_has_that_phase():
    job = {"model": {"seq_length": 512}, "checkpoint": {"save": "out"}}
    assert [phase["name"] for phase in explain(job, model=QWEN3_MOE)["phases"]] == ["train", "save"]


def test_the_planner_names_a_tight_layout_that_is_much_faster():
    env = Environment(16, "h100")
    found = plan(MIXTRAL, env, top=1)
    best, tight = found["layouts"][0], found["tight"]
    memory = [explain(MIXTRAL, env=env, overrides=e["overrides"])["memory"] for e in (best, tight)]
    assert [each["verdict"] for each in memory] == ["fits", "tight"]
    assert best["step_seconds"] > 1.1 * tight["step_seconds"]
    assert any(note.startswith("a tight layout would be") for note in found["notes"])


def test_the_planner_keeps_the_host_within_bounds():
    def layouts(host):
        env = Environment(8, "h100", host_memory=host)
        return plan(CONFIGS / "qwen3-30b-a3b.yaml", env, OFFLOADED, top=1)["layouts"], env

    assert "optimizer_offload_fraction" not in layouts(2048)[0][0]["overrides"]
    (layout,), env = layouts(400)
    assert layout["overrides"].get("optimizer_offload_fraction", 0) < 1
    found = explain(CONFIGS / "qwen3-30b-a3b.yaml", env=env, overrides=layout["overrides"])
    assert (found["memory"]["verdict"], found["host"]["verdict"]) == ("fits", "fits")
