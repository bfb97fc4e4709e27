import itertools
import random

import pytest
import yaml

from moeconf import Environment, TransformerConfig, validate
from moeconf.cli import main
from moeconf.engine import fixes
from moeconf.rules.declare import EXAMPLE_BASE
from moeconf.rules.edits import CP, EP, ETP, FIRST, LAST, LAYOUT, PP, TP, VPP
from moeconf.rules.launch.examples import MOE, PIPELINE


def errors(edit, **env):
    return validate(EXAMPLE_BASE | edit, env=Environment(**env)).errors


@pytest.fixture
def evaluations(monkeypatch):
    """The values of each run of the engine."""
    runs, evaluate = [], fixes.evaluate

    def counted(job, *rest):
        runs.append(job.values)
        return evaluate(job, *rest)

    monkeypatch.setattr(fixes, "evaluate", counted)
    return runs


@pytest.mark.parametrize("env", [{}, {"gpus": 8}, {"gpus": 240}])
def test_the_layout_changes_before_the_model(env):
    (found,) = errors({**MOE, "num_moe_experts": 60, EP: 8}, **env)
    assert found.fix == {EP: 4}


def test_61_layers_keep_their_16_stages():
    (found,) = errors({**PIPELINE, "num_layers": 61, PP: 16})
    assert found.fix == {FIRST: 3, LAST: 2}


def test_every_uneven_pipeline_gets_a_split_on_the_same_stages():
    for layers, stages, chunks in itertools.product(range(16, 64, 3), (2, 3, 8), (None, 2)):
        edit = {**PIPELINE, "num_layers": layers, PP: stages, VPP: chunks, "mtp_num_layers": 1}
        for found in errors(edit):
            assert found.fix, edit
            assert found.fix.keys().isdisjoint({"num_layers", PP}), edit
            assert errors(edit | found.fix) == []


def test_a_layout_is_written_where_edge_stages_cannot_help():
    (found,) = errors({**PIPELINE, "num_layers": 61, PP: 16, VPP: 2, "mtp_num_layers": 1})
    assert found.fix == {LAYOUT: "Et|(tt|)*30mL"}


@pytest.mark.parametrize(
    ("pattern", "fixed"),
    [
        ([0, 1, 1, 1], [0, 1, 1, 1, 1, 1, 1, 1]),
        ([0, 1], [0, 1] * 4),
        ([1, 0, 1, 0, 1], [1, 0] * 4),
        ([0, 0] + [1] * 10, [0, 0] + [1] * 6),
    ],
)
def test_a_pattern_is_carried_on_as_it_began(pattern, fixed):
    (found,) = errors({**MOE, "moe_layer_freq": pattern})
    assert found.fix == {"moe_layer_freq": fixed}


def test_an_edit_that_adds_an_error_is_passed_over():
    (found,) = errors({**MOE, "num_moe_experts": 30, EP: 7}, gpus=21)
    assert found.fix == {EP: 1}  # 2, 5 and 6 divide the experts too, but not the GPUs


def test_an_edit_that_adds_a_warning_comes_second():
    wide = {**MOE, "bf16": True, "hidden_size": 4096, "moe_ffn_hidden_size": 16384}
    edit = {**wide, "num_moe_experts": 16, "moe_router_topk": 16, EP: 6}
    assert errors(edit, gpus=48)[0].fix == {EP: 2}
    assert errors(edit, gpus=48, device="a40")[0].fix == {EP: 8}


def test_one_wrong_size_gives_one_error():
    (found,) = errors({**MOE, TP: 3, "sequence_parallel": True, "seq_length": 4096}, gpus=8)
    assert found.origin == "megatron"
    assert found.fix == {TP: 4}
    assert "(PAR501)" in found.message
    assert {"num_attention_heads", "gpus", "seq_length"} <= set(found.fields)


def test_independent_mistakes_stay_apart_and_each_get_a_fix():
    edit = {**MOE, TP: 2, "sequence_parallel": True, "moe_ffn_hidden_size": 511, "seq_length": 1023}
    first, second = errors(edit)
    assert errors(edit | first.fix | second.fix) == []


def test_a_warning_does_not_repeat_an_error():
    report = validate(EXAMPLE_BASE | MOE | {"moe_flex_dispatcher_backend": "ncclep"})
    assert [found.origin for found in report.diagnostics] == ["megatron"]


def test_a_valid_config_is_checked_once(evaluations):
    TransformerConfig(**EXAMPLE_BASE)
    with pytest.warns(UserWarning, match="IGN524"):
        TransformerConfig(**EXAMPLE_BASE, window_attn_skip_freq=2)
    assert len(evaluations) == 2


def test_the_search_is_short_for_a_huge_config(evaluations):
    edit = {**MOE, **PIPELINE, "num_layers": 99_999, "moe_layer_freq": [1] * 99_999, EP: 7, TP: 2}
    codes = sorted(found.code for found in errors(edit, gpus=10**8 + 7, device="h100"))
    assert codes == ["MOE503", "MOE505", "PAR501", "PAR502", "PIP501"]
    assert len(evaluations) <= 3


@pytest.mark.parametrize("size", [TP, PP, VPP, EP, "context_parallel_size", "micro_batch_size"])
def test_absurd_sizes_get_findings(size):
    batch = {"seq_length": 4096, "micro_batch_size": 1, "global_batch_size": 64}
    assert errors({**MOE, **PIPELINE, **batch, size: 10**18}, gpus=8, device="h100")


def test_two_findings_about_one_size_get_one_fix():
    path, env = "configs/mixtral-8x7b.yaml", Environment(gpus=64)
    assert {str(e.fix) for e in validate(path, env=env, overrides={EP: 64}).errors} == {
        str({EP: 8})
    }


def test_all_fixes_of_a_report_work_together():
    choices = {
        **{size: [1, 2, 3, 4, 6, 8, 16, 64] for size in (TP, PP, EP, CP, ETP)},
        VPP: [None, 2, 3],
        "sequence_parallel": [False, True],
        "num_layers": [12, 30, 61],
        "num_moe_experts": [8, 60],
        "moe_router_topk": [2, 9],
        "seq_length": [1500, 4096],
        "global_batch_size": [24, 512],
        "moe_token_dispatcher_type": ["alltoall", "flex"],
        "recompute_granularity": [None, "full"],
        "moe_shared_expert_overlap": [False, True],
    }
    rng, several = random.Random(0), 0
    for _ in range(150):
        values = EXAMPLE_BASE | MOE | {"pipeline_dtype": "float32", "micro_batch_size": 1}
        values |= {name: rng.choice(choices[name]) for name in rng.sample(list(choices), 7)}
        env = Environment(gpus=rng.choice([8, 24, 64]))
        report = validate(values, env=env)
        edits = [found.fix for found in report.diagnostics if found.fix]
        together = {name: value for edit in edits for name, value in edit.items()}
        assert all(edit.items() <= together.items() for edit in edits), values
        unfixed = {found.code for found in report.errors if not found.fix}
        assert {e.code for e in validate(values | together, env=env).errors} <= unfixed, values
        several += len(edits) > 1 and not unfixed
    assert several


FLAGS = """--num-layers 8 --hidden-size 1024 --num-attention-heads 16 --seq-length 2050 --swiglu
--max-position-embeddings 2050 --micro-batch-size 1 --disable-bias-linear --num-experts 8 """


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        (FLAGS + "--moe-token-dispatcher-type flex --expert-model-parallel-size 8", " --bf16"),
        (FLAGS.replace("2050", "2048") + "--context-parallel-size 2", " --context-parallel-size 1"),
    ],
)
def test_a_fix_for_flags_can_be_pasted(text, fix, tmp_path, capsys):
    (path := tmp_path / "flags.txt").write_text(text)
    main(["validate", str(path), "--gpus", "8" if "flex" in text else "1"])
    assert f"  fix:{fix}\n" in capsys.readouterr().out


def test_a_fix_of_several_keys_is_yaml(tmp_path, capsys):
    values = EXAMPLE_BASE | PIPELINE | {"num_layers": 61, PP: 16}
    (path := tmp_path / "job.yaml").write_text(yaml.safe_dump(values))
    main(["validate", str(path)])
    pasted = capsys.readouterr().out.partition("fix:")[2].partition("\n\n")[0]
    assert yaml.safe_load(pasted) == {FIRST: 3, LAST: 2}
