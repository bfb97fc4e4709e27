"""Which layout comes first, and the rates that it is given."""

import json
import random

import pytest

from moeconf import Environment, plan
from moeconf.checking import check
from moeconf.cli import main
from moeconf.planning.planner import make_plan
from moeconf.planning.search import ABOUT_AS_QUICK
from moeconf.planning.throughput import ERROR, token_count
from tests.planning.test_write import VERL
from tests.readers.helpers import QWEN3_MOE, write

QWEN3 = "configs/qwen3-30b-a3b.yaml"
DENSE = {"num_layers": 4, "hidden_size": 512, "num_attention_heads": 8, "vocab_size": 1024}
DENSE |= {"seq_length": 1024, "global_batch_size": 16, "bf16": True}


def seconds(model, job, gpus, device="h100", memory=None):
    layouts = make_plan(check(model, None, Environment(gpus, device, memory_gib=memory), job), 1)
    return layouts.layouts[0].seconds if layouts.layouts else float("inf")


@pytest.mark.parametrize("seed", range(8))
def test_more_or_larger_gpus_are_never_slower(seed):
    rng = random.Random(seed)
    model = QWEN3_MOE | {"num_hidden_layers": rng.choice([8, 12, 13, 24]), "num_experts": 32}
    job = {"seq_length": rng.choice([2048, 8192]), "global_batch_size": rng.choice([64, 512])}
    gpus, memory = rng.choice([2, 4]), rng.uniform(7, 10)
    series = [(gpus, "h100", memory), (gpus, "h100", 1.2 * memory), (gpus, "h200", 1.5 * memory)]
    series += [(2 * gpus, "h200", 1.5 * memory), (2 * gpus, "h200", 3 * memory)]
    found = [seconds(model, job, *target) for target in series]
    assert found[-1] < found[0] < float("inf")
    assert all(each <= ABOUT_AS_QUICK * min(found[: n + 1]) for n, each in enumerate(found))


def test_a_larger_gpu_may_offload_as_much_as_a_smaller_one():
    job = {"seq_length": 4096, "global_batch_size": 1536}
    assert seconds(QWEN3, job, 4, "h200") < seconds(QWEN3, job, 4, "h100") < float("inf")


def test_a_larger_gpu_may_change_a_trainers_settings_as_a_smaller_one_does(tmp_path):
    path = write(tmp_path, VERL, "grpo.sh")

    def best(memory):
        checked = check(path, None, Environment(4, "h100", memory_gib=memory), model=QWEN3_MOE)
        return make_plan(checked, 1, keep=["context_parallel_size"]).layouts[0]

    smaller, larger = best(12), best(16)
    assert smaller.layout.budget or smaller.layout.levers
    assert larger.seconds <= ABOUT_AS_QUICK * smaller.seconds


def test_a_note_says_when_fewer_gpus_would_be_faster():
    def notes(gpus):
        found = plan(DENSE, Environment(gpus, "h100"), top=1, keep=["context_parallel_size"])
        return [note for note in found["notes"] if "fewer GPUs" in note]

    assert notes(8) == []
    assert "on 8," in notes(12)[0]


def test_of_layouts_within_two_percent_the_plainer_comes_first(monkeypatch):
    checked = check(
        QWEN3, None, Environment(32, "h100"), {"seq_length": 8192, "global_batch_size": 512}
    )
    (chosen,) = make_plan(checked, 1).layouts
    monkeypatch.setattr("moeconf.planning.search.ABOUT_AS_QUICK", 1)
    near = [r for r in make_plan(checked, 5).layouts if r.seconds <= chosen.seconds]
    assert near[0].seconds < chosen.seconds <= 1.02 * near[0].seconds
    assert all(chosen.layout.complexity() <= each.layout.complexity() for each in near)
    assert chosen.layout.split.vpp < near[0].layout.split.vpp


@pytest.mark.parametrize(
    ("edit", "passes", "keys"),
    [
        ({}, (6, 6), 512),
        ({"share_embeddings_and_output_weights": True}, (6, 6), 512),
        ({"finetuning_type": "lora", "lora_rank": 8}, (4, 6), 512),
        ({"window_size": [128, 0]}, (6, 6), 128),
    ],
)
def test_the_rates_follow_from_the_step(edit, passes, keys):
    (best,) = plan(DENSE, Environment(2, "h100"), edit, top=1, tokens="300B")["layouts"]
    estimate, rate = best["estimate"], 16 * 1024 / best["step_seconds"]
    weights, attention = 4 * 12 * 512**2 + 1024 * 512, 4 * 2 * 512 * keys
    flops = passes[0] * weights + passes[1] * attention
    assert estimate["tokens_per_second"] == pytest.approx(rate)
    assert estimate["days"] == pytest.approx(300e9 / rate / 86400)
    assert estimate["mfu"] == pytest.approx(rate * flops / (2 * 989e12), rel=0.005)
    assert estimate["error"] == ERROR._asdict()


def test_the_text_marks_its_rates_as_estimates(capsys):
    options = ["plan", QWEN3, "--gpus=16", "--device=h100", "--top=1"]
    assert main([*options, "--format=json"]) == 0
    assert json.loads(capsys.readouterr().out)["own"]["estimate"]["days"] is None
    assert main([*options, "--tokens=1T"]) == 0
    text = " ".join(capsys.readouterr().err.split())
    for words in ("are estimates", "tokens/s MFU days", str(ERROR)):
        assert words in text


@pytest.mark.parametrize(
    "typed",
    [
        *(1.5e12, 15 * 10**11, "1.5e12", "1.5E+12", "1_500_000_000_000", "1,500,000,000,000"),
        *("1.5T", "1.5t", "1500B", "1,500 B", " 1.5 trillion", "1500000M", "1.5T tokens"),
    ],
)
def test_tokens_are_taken_as_people_type_them(typed):
    assert token_count(typed) == 1.5e12


@pytest.mark.parametrize("typed", ["", "0", "-1T", "1,5T", "T", "nan", "inf", "1e999", "15TB"])
def test_other_text_is_no_number_of_tokens(typed, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", QWEN3, f"--tokens={typed}"])
    assert "no number of tokens" in capsys.readouterr().err
