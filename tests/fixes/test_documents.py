"""Edits of YAML and JSON change the value, and leave all other text as it is."""

import json

import pytest

from moeconf import Environment
from moeconf.fixes import Obstacle
from tests.fixes.formats import MODEL, checked, rewritten
from tests.readers.helpers import DENSE

TP, CP = "tensor_model_parallel_size", "context_parallel_size"
FLAGS = "MODEL_ARGS:\n  --num-layers: 8\n  --hidden-size: 1024\n  --num-attention-heads: 16\n"
SIZES = '"num_layers": 8, "hidden_size": 1024, "num_attention_heads": 16'


@pytest.mark.parametrize(
    ("before", "edit", "after"),
    [
        (f"{TP}:   3  # three\n", {TP: 2}, f"{TP}:   2  # three\n"),
        (f'{TP}: "3"\n', {TP: 2}, f'{TP}: "2"\n'),
        (f"{TP}:\n  3\n", {TP: 2}, f"{TP}:\n  2\n"),
        ("fp8:\n", {"fp8": "hybrid"}, "fp8: hybrid\n"),
        ("fp8: 'e4m3'\n", {"fp8": "hybrid"}, "fp8: 'hybrid'\n"),
        ("fp8: 'e4m3'\n", {"fp8": None}, "fp8: null\n"),
        ('cp_comm_type: ["p2p"]\n', {"cp_comm_type": ["a2a"]}, 'cp_comm_type: ["a2a"]\n'),
        ("bf16: False\n", {"bf16": True}, "bf16: True\n"),
        ("bf16: true # é\n\n# end\n", {TP: 2}, f"bf16: true # é\n{TP}: 2\n\n# end\n"),
        ("bf16: true", {TP: 2, CP: 2}, f"bf16: true\n{TP}: 2\n{CP}: 2"),
        ("...\n", {"layernorm_epsilon": 1e-6}, "layernorm_epsilon: 1.0e-06\n...\n"),
        (
            "recompute_modules:\n  - mlp  # large\n  - moe\nbf16: true\n",
            {"recompute_modules": ["mlp"]},
            "recompute_modules: [mlp]\n# large\nbf16: true\n",
        ),
        (f"{TP}: &n 3\n{CP}: *n\n", {CP: 2}, f"{TP}: &n 3\n{CP}: 2\n"),
        (f"{TP}: &n 3\n{CP}: *n\n", {TP: 2}, f"{TP}: 2\n{CP}: &n 3\n"),
        (f"x-tp: &n 3\n{TP}: *n\n", {TP: 2}, f"x-tp: &n 2\n{TP}: *n\n"),
        (f"x-n: &n 3\n{TP}: *n\n{CP}: *n\n", {TP: 2}, f"x-n: &n 3\n{TP}: 2\n{CP}: *n\n"),
        (f"x-a: &a {{{TP}: 3}}\n<<: *a\n", {TP: 2}, f"x-a: &a {{{TP}: 3}}\n<<: *a\n{TP}: 2\n"),
        (f"_n: 3\n{TP}: ${{_n}}\n", {TP: 2}, f"_n: 2\n{TP}: ${{_n}}\n"),
        (f"{CP}: 3\n{TP}: ${{{CP}}}\n", {TP: 2}, f"{CP}: 3\n{TP}: 2\n"),
        (f"{TP}: ${{oc.env:NO_TP,3}}\n", {TP: 2}, f"{TP}: ${{oc.env:NO_TP,2}}\n"),
    ],
)
def test_flat_yaml(before, edit, after):
    assert rewritten("a.yaml", DENSE + before, edit) == DENSE + after


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("a.json", f"{{{SIZES}}}", f'{{{SIZES}, "fp8": "hybrid"}}'),
        ("a.json", f'{{{SIZES},"fp8":null}}', f'{{{SIZES},"fp8":"hybrid"}}'),
        (
            "a.json",
            f'{{\n\t{SIZES},\n\t"bf16": true\n}}\n',
            f'{{\n\t{SIZES},\n\t"bf16": true,\n\t"fp8": "hybrid"\n}}\n',
        ),
        (
            "a.yaml",
            "{num_layers: 8, hidden_size: 1024,\n num_attention_heads: 16  # n\n}",
            "{num_layers: 8, hidden_size: 1024,\n num_attention_heads: 16,  # n\n fp8: hybrid\n}",
        ),
    ],
)
def test_json_and_flow_style(name, before, after):
    assert rewritten(name, before, {"fp8": "hybrid"}) == after


def test_a_parents_value_is_set_in_the_child():
    parent = {"base.yaml": f"{DENSE}{TP}: 3\n"}
    child = "defaults:\n  - base\n  - _self_\n"
    assert rewritten("a.yaml", child, {TP: 2}, parent) == f"{child}{TP}: 2\n"


def test_a_child_that_its_parent_overrides_has_no_edit():
    parent = {"base.yaml": f"{DENSE}{TP}: 3\n"}
    child = "defaults: [_self_, base]\n"
    assert rewritten("a.yaml", child, {TP: 2}, parent) is Obstacle.NOT_VERIFIED


@pytest.mark.parametrize(
    "text", [f"{DENSE}{TP}: ${{oc.env:TP,1}}\n", FLAGS + "  --tensor-model-parallel-size: ${TP}\n"]
)
def test_a_variable_from_outside_is_not_written_over(text):
    env = Environment(variables={"TP": "3"})
    assert rewritten("a.yaml", text, {TP: 2}, env=env) is Obstacle.FROM_OUTSIDE


@pytest.mark.parametrize(
    ("before", "edit", "after"),
    [
        ("  --swiglu: true\n", {TP: 2}, "  --swiglu: true\n  --tensor-model-parallel-size: 2\n"),
        ("  --bf16: true\nENV_VARS: {}\n", {"bf16": False}, "ENV_VARS: {}\n"),
        ("  --bf16: true  # why\n", {"bf16": False}, "  # why\n"),
        ("  --bf16: false\n", {"bf16": True}, "  --bf16: true\n"),
        ("  --bf16: true\n", {"bf16": False, "fp16": True}, "  --fp16: true\n"),
        ("  <<: {--bf16: true}\n", {"bf16": False}, "  <<: {--bf16: true}\n  --bf16: false\n"),
        (
            "  --context-parallel-size: ${NO_CP:-3}\n",
            {CP: 2},
            "  --context-parallel-size: ${NO_CP:-2}\n",
        ),
        ("", {"recompute_modules": ["mlp", "moe"]}, '  --recompute-modules: "mlp moe"\n'),
    ],
)
def test_model_args(before, edit, after):
    assert rewritten("a.yaml", FLAGS + before, edit) == FLAGS + after


def test_a_section_that_another_key_merges_is_not_edited():
    text = FLAGS.replace("MODEL_ARGS:", "MODEL_ARGS: &all") + "MODEL_ARGS_2: {<<: *all}\n"
    assert rewritten("a.yaml", text, {TP: 2}) is Obstacle.SHARED


def test_nemo_rl_gets_the_sections_that_it_lacks():
    parent = {
        "base.yaml": "policy:\n  megatron_cfg: {enabled: true, activation_checkpointing: false}\n"
    }
    child = "defaults: base.yaml\npolicy:\n    precision: bfloat16\nlogger: {}\n"
    added = "    megatron_cfg:\n        activation_checkpointing: true\n"
    added += "        recompute_granularity: full\n"
    edit = {"recompute_granularity": "full", "recompute_method": "uniform"}
    after = rewritten("a.yaml", child, edit, parent, model=MODEL)
    assert after == child.replace("logger", added + "logger")


def test_the_edited_text_is_read_with_the_same_model():
    text = "policy:\n  hf_config_overrides: {rope_theta: 5000}\n  megatron_cfg: {enabled: true}\n"
    others = {"config.json": json.dumps(MODEL)}
    after = rewritten("a.yaml", text, {TP: 2}, others, model="config.json")
    assert after == text.replace("true}", f"true, {TP}: 2}}")


FACTORY = "model_name_or_path: a/b\nexport_hf_on_finish: true\n"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", "extra_config:\n  model.cp_comm_type: a2a\n"),
        ("extra_config: {model.cp_comm_type: p2p}\n", "extra_config: {model.cp_comm_type: a2a}\n"),
        (
            """extra_config: '{"model.cp_comm_type": "p2p"}'\n""",
            """extra_config: '{"model.cp_comm_type": "a2a"}'\n""",
        ),
        (
            r'extra_config: "{\"model.cp_comm_type\": null}"',
            r'extra_config: "{\"model.cp_comm_type\": \"a2a\"}"',
        ),
        (
            'extra_config: |\n  {\n    "train.train_iters": 5\n  }\n',
            'extra_config: |\n  {\n    "train.train_iters": 5,\n'
            '    "model.cp_comm_type": "a2a"\n  }\n',
        ),
    ],
)
def test_llamafactorys_extra_config(before, after):
    assert (
        rewritten("a.yaml", FACTORY + before, {"cp_comm_type": "a2a"}, model=MODEL)
        == FACTORY + after
    )


def test_an_extra_config_in_a_file_of_its_own_is_not_edited():
    text, others = f"{FACTORY}extra_config: more.json\n", {"more.json": '{"model.fp8": "e4m3"}'}
    assert rewritten("a.yaml", text, {"fp8": "hybrid"}, others, model=MODEL) is Obstacle.OTHER_FILE


def test_llamafactorys_global_batch_is_its_accumulation():
    text = f"{FACTORY}per_device_train_batch_size: 2\ngradient_accumulation_steps: 4\n"
    after = rewritten(
        "a.yaml", text, {"global_batch_size": 32}, model=MODEL, env=Environment(gpus=8)
    )
    assert after == text.replace("steps: 4", "steps: 2")


def test_a_field_that_a_named_recipe_of_bridge_overwrites_is_not_offered_as_a_fix():
    text = "mixed_precision: bf16_with_fp8_current_scaling_mixed\nmodel:\n  fp8_output_proj: true\n"
    edit = {"fp8_recipe": "mxfp8"}  # the first choice in any other file
    assert rewritten("bridge.yaml", text, edit, model=MODEL) is Obstacle.NOT_VERIFIED
    result = checked("bridge.yaml", text, model=MODEL)
    (found,) = result.report.errors
    assert (found.code, found.fix) == ("NUM005", {"fp8_output_proj": False})
    assert result.fixes.patch_for([found]).after == text.replace("true", "false")


def test_bridge_is_edited_in_the_section_that_wins():
    text = "model:\n  hf_model_id: a/b\nmixed_precision:\n  bf16: true\n  fp8: e4m3\n"
    assert rewritten("a.yaml", text, {"fp8": None}, model=MODEL) == text.replace("e4m3", "null")


def test_ms_swifts_yaml():
    text = "model: a/b\nfp8_format: e4m3\ntrain_iters: 5\n"
    edit = {"fp8": None, "recompute_granularity": None, "qk_layernorm": True}
    assert rewritten("a.yaml", text, edit, model=MODEL) == (
        "model: a/b\ntrain_iters: 5\nrecompute_granularity: none\n"
        "megatron_extra_kwargs:\n  qk_layernorm: true\n"
    )
