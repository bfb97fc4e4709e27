"""Hover and completion, through a real client. `|` is the cursor."""

import pytest

from moeconf.config.catalog import declared
from tests.lsp.editor import FLAT, SCRIPT

pytestmark = pytest.mark.asyncio(loop_scope="session")

MEGATRON = SCRIPT.rstrip() + " "
VERL = "python3 -m verl.trainer.main_ppo model_engine=megatron \\\n  "
ENGINE = "actor_rollout_ref.actor.megatron."
SWIFT = "megatron sft --model Qwen/Qwen3-30B-A3B \\\n  "
SLIME = "python3 train.py --actor-num-nodes 1 --rollout-batch-size 8 \\\n  "
BRIDGE = "python scripts/training/run_recipe.py --recipe qwen3_30b_a3b_pretrain_config "
NEMO = "policy:\n  megatron_cfg:\n    enabled: true\n    "
FACTORY = "model_name_or_path: Qwen/Qwen3-30B-A3B\nstage: sft\nexpert_model_parallel_size: 2\n"


def doc(field):
    return " ".join(declared(field).doc.split())


TP = doc("tensor_model_parallel_size")


@pytest.mark.parametrize(
    ("name", "text", "parts"),
    [
        ("a.sh", MEGATRON + "--moe-router-t|opk 2", [doc("moe_router_topk"), "0.20", "is `2`"]),
        ("a.sh", MEGATRON + "--num-exp|erts=8", [doc("num_moe_experts"), "a whole number"]),
        ("a.sh", MEGATRON + "--disable-b|ias-linear", ["Sets `add_bias_linear` to `false`"]),
        ("a.sh", MEGATRON + "--lr-decay-st|yle cosine", ["The curve", "`cosine`", "is `linear`"]),
        ("a.sh", MEGATRON.replace("0.20", "0.17") + "--l|r 1", ["Megatron 0.17"]),
        ("a.sh", VERL + ENGINE + "tensor_mo|del_parallel_size=2", [TP, "(verl)", "is `1`"]),
        ("a.sh", f"{VERL}+{ENGINE}override_transformer_config.f|p8=e4m3", [doc("fp8")]),
        ("a.sh", SWIFT + "--tensor_mo|del_parallel_size 2", [TP, "(ms-swift)"]),
        ("a.sh", SLIME + "--advantage-e|stimator grpo", ["(slime)", "`gspo`"]),
        ("a.sh", SLIME + "--tensor-mo|del-parallel-size 2", [TP, "Megatron 0.16"]),
        ("a.sh", BRIDGE + "model.tensor_mo|del_parallel_size=2", [TP, "(Megatron Bridge)"]),
        ("a.yaml", NEMO + "tensor_mo|del_parallel_size: 2", [TP, "(NeMo-RL)"]),
        ("a.yaml", FACTORY + "cutoff|_len: 2048", [doc("seq_length"), "(LlamaFactory)"]),
        ("a.yaml", "MODEL_ARGS:\n  --tensor-mo|del-parallel-size: 2", [TP]),
        ("a.yaml", FLAT + "tensor_mo|del_parallel_size: 2", [TP, "at least 1"]),
        ("a.json", '{\n "num_layers": 8,\n "tensor_mo|del_parallel_size": 2\n}', [TP]),
    ],
    ids=range(16),
)
async def test_hover(editor, name, text, parts):
    shown = await editor.hover(name, text)
    assert [part for part in parts if part not in shown] == []


@pytest.mark.parametrize(
    "text",
    [MEGATRON + "--no-such-fl|ag", MEGATRON + "# --num-ex|perts", "git push --lo|ad"],
    ids=range(3),
)
async def test_no_hover(editor, text):
    assert await editor.hover("a.sh", text) is None


@pytest.mark.parametrize(
    ("name", "text", "offered", "replaced", "absent"),
    [
        ("a.sh", MEGATRON + "--moe-rou|", "--moe-router-topk", "--moe-rou", "--actor-num-nodes"),
        ("a.sh", SCRIPT + "ARGS=(\n  --|", "--moe-router-topk", "--", "--actor-num-nodes"),
        ("a.sh", SWIFT + '--model_type "a\n--|', "--tuner_type", "--", "--moe-router-topk"),
        ("a.sh", SLIME + "--|", "--actor-num-nodes", "--", "--tuner_type"),
        ("a.sh", VERL + "actor_r|", "actor_rollout_ref", "actor_r", "actor"),
        ("a.sh", VERL + ENGINE + "exp|", "expert_model_parallel_size", "exp", "_target_"),
        ("a.yaml", NEMO + "|", "moe_router_dtype", "", "policy"),
        ("a.yaml", NEMO + "exp|\n    fp8_cfg: {}", "expert_model_parallel_size", "exp", "policy"),
        ("a.yaml", FLAT + "moe_r|", "moe_router_topk", "moe_r", "--moe-router-topk"),
    ],
    ids=range(9),
)
async def test_completion_of_names(editor, name, text, offered, replaced, absent):
    found = await editor.completions(name, text)
    assert found[offered] == replaced
    assert absent not in found


@pytest.mark.parametrize(
    ("name", "text", "values"),
    [
        ("a.sh", MEGATRON + "--moe-router-dtype |", {"fp32", "fp64"}),
        ("a.sh", MEGATRON + "--moe-router-dtype=f|", {"fp32", "fp64"}),
        ("a.sh", MEGATRON + "--moe-router-dtype fp32 |", set()),
        ("a.sh", MEGATRON + "--sequence-parallel |", set()),
        ("a.sh", SWIFT + "--sequence_parallel |", {"true", "false"}),
        ("a.sh", VERL + ENGINE + "sequence_parallel=|", {"true", "false"}),
        ("a.yaml", FLAT + "moe_router_dtype: |", {"fp32", "fp64"}),
        ("a.yaml", NEMO + "moe_router_dtype: f|", {"fp32", "fp64"}),
    ],
    ids=range(8),
)
async def test_completion_of_values(editor, name, text, values):
    assert set(await editor.completions(name, text)) == values


async def test_completion_in_lists(editor):
    assert "moe_act" in await editor.completions("a.sh", MEGATRON + "--recompute-modules mlp |")
    assert "moe_act" in await editor.completions("a.yaml", FLAT + "recompute_modules:\n- |")
    assert "moe_act" in await editor.completions("a.yaml", FLAT + "recompute_modules: [mlp, |]")


async def test_flags_are_those_of_the_release(editor):
    old = await editor.completions("old.sh", MEGATRON.replace("0.20", "0.16") + "--|")
    new = await editor.completions("new.sh", MEGATRON + "--|")
    assert "--moe-flex-dispatcher-num-sms" in new.keys() - old.keys()


async def test_the_release_outlasts_text_that_does_not_parse(editor):
    text = SLIME + "--bf16\n"
    await editor.check("a.sh", text)
    await editor.check("a.sh", text + "ARGS=(\n--")
    assert "Megatron 0.16" in await editor.hover("a.sh", text + "ARGS=(\n--num-l|ayers")


async def test_a_sourced_file_has_the_flags_of_its_job(editor):
    (editor.folder / "more.sh").write_text("")
    await editor.check("job.sh", f'source "$(dirname "$0")/more.sh"\n{SWIFT}$MORE')
    assert "--tuner_type" in await editor.completions("more.sh", 'MORE="--|"')
