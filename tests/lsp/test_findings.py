"""Findings and their fixes, through a real client."""

import random

import pytest
from lsprotocol import types

from tests.lsp.editor import FLAT, SCRIPT

pytestmark = pytest.mark.asyncio(loop_scope="session")

FAULTY = SCRIPT.replace("TP=2", "TP=3")
SOURCING = SCRIPT.replace("TP=2", 'TP=2\nsource "$(dirname "$0")/memory.sh"').replace(
    "--bf16", "--bf16 --recompute-granularity $RECOMPUTE"
)
MENDED = "RECOMPUTE='full --recompute-method block --recompute-num-layers 1'\n"
VERL = """\
python3 -m verl.trainer.main_ppo model_engine=megatron \\
    actor_rollout_ref.actor.megatron.tensor_model_parallel_size=0
"""
EVERYWHERE = types.Range(types.Position(0, 0), types.Position(99, 0))


def errors(diagnostics):
    return [each for each in diagnostics if each.severity == types.DiagnosticSeverity.Error]


def codes(diagnostics):
    return [each.code for each in diagnostics]


async def test_open_a_script_apply_the_fix_and_see_the_finding_clear(editor):
    editor.type("job.sh", SCRIPT.replace("$TP", "3"))
    [found] = await editor.shown("job.sh")
    assert (found.code, found.source) == ("PAR002", "moeconf")
    assert found.severity == types.DiagnosticSeverity.Error
    assert editor.underlined("job.sh", found) == "--tensor-model-parallel-size 3"
    assert "\nhint: " in found.message

    [action] = await editor.actions("job.sh", found.range)
    assert action.title == "Fix PAR002: --tensor-model-parallel-size 4"
    assert action.is_preferred
    fixed = editor.edited_by(action, "job.sh")
    assert fixed == SCRIPT.replace("$TP", "4")

    editor.type("job.sh", fixed)
    assert await editor.shown("job.sh") == []
    assert not list(editor.folder.iterdir())


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\r\n"),
        ("#!/bin/bash\n# moeconf: --megatron 0.20\n", "\ufeff"),
        ("TP=", "NAME='\U0001f680é'; TP="),
        ("TP=", "# \f \u2028\nTP="),
    ],
    ids=["CRLF", "BOM", "wide characters", "other line breaks"],
)
async def test_spans_and_edits_in_scripts_as_people_save_them(editor, old, new):
    text = FAULTY.replace(old, new) + "# moeconf: --megatron 0.20"
    [found] = await editor.check("job.sh", text)
    assert editor.underlined("job.sh", found) == "3"
    [action] = await editor.actions("job.sh", found.range)
    assert editor.edited_by(action, "job.sh") == text.replace("TP=3", "TP=4")


async def test_yaml_counts_lines_that_the_editor_does_not(editor):
    [found] = await editor.check("job.yaml", FLAT + "# \u2028\nhidden_dropout: 2 # high\n")
    assert editor.underlined("job.yaml", found) == "hidden_dropout: 2"


async def test_a_trainers_override(editor):
    [found] = errors(await editor.check("grpo.sh", VERL))
    assert editor.underlined("grpo.sh", found) == VERL.split()[-1]


async def test_a_fix_that_would_be_held_back_says_why_and_is_not_preferred(editor):
    [found] = await editor.check("job.sh", SCRIPT.replace("size 64", "size 62"))
    [action] = await editor.actions("job.sh", found.range)
    assert action.title.endswith("64 (but it changes the batch (global_batch_size))")
    assert not action.is_preferred
    assert editor.edited_by(action, "job.sh") == SCRIPT
    assert await editor.actions("job.sh", EVERYWHERE, ["source.fixAll"]) == ()


async def test_a_warnings_fix_is_not_preferred(editor):
    [found] = await editor.check("job.yaml", FLAT + "num_moe_experts: 8\n")
    [action] = await editor.actions("job.yaml", found.range)
    assert not action.is_preferred
    assert await editor.check("job.yaml", editor.edited_by(action, "job.yaml")) == []


async def test_fix_all(editor):
    text = FAULTY.replace("alltoall\n", "alltoall --recompute-granularity full")
    assert len(await editor.check("job.sh", text.replace("\n", "\r\n"))) == 2
    [action] = await editor.actions("job.sh", EVERYWHERE, ["source.fixAll"])
    fixed = editor.edited_by(action, "job.sh")
    assert fixed.count("\n") == fixed.count("\r\n")
    assert await editor.check("job.sh", fixed) == []


async def test_a_fix_is_for_the_latest_text(editor):
    await editor.check("job.sh", FAULTY)
    editor.type("job.sh", FAULTY.replace("TP=", "\n\nTP="))
    [action] = await editor.actions("job.sh", EVERYWHERE)
    assert editor.edited_by(action, "job.sh") == SCRIPT.replace("TP=2", "\n\nTP=4")


async def test_a_finding_in_a_sourced_file_is_shown_in_both_and_cleared(editor):
    (editor.folder / "memory.sh").write_text("# memory\nRECOMPUTE=full\n")
    [here] = await editor.check("job.sh", SOURCING)
    [there] = await editor.shown("memory.sh", 1)
    assert editor.underlined("job.sh", here).startswith("source ")
    assert here.message.startswith("memory.sh:2: ")
    assert here.related_information[0].location == types.Location(
        editor.uri("memory.sh"), there.range
    )
    assert editor.underlined("memory.sh", there) == "full"

    editor.type("memory.sh", "\n\nRECOMPUTE=full\n")
    [there] = await editor.shown("memory.sh", 1)
    assert editor.underlined("memory.sh", there) == "full"
    [action] = await editor.actions("memory.sh", there.range)
    assert "in job.sh" in action.title
    assert "--recompute-method uniform" in editor.edited_by(action, "job.sh")

    editor.type("memory.sh", MENDED)  # and not saved
    await editor.shown("job.sh", 0)
    await editor.shown("memory.sh", 0)
    editor.close("memory.sh")
    await editor.shown("job.sh", 1)
    await editor.shown("memory.sh", 1)
    editor.close("job.sh")
    await editor.shown("job.sh", 0)
    await editor.shown("memory.sh", 0)


async def test_a_file_that_changes_on_disk(editor):
    (editor.folder / "memory.sh").write_text("RECOMPUTE=full\n")
    assert codes(await editor.check("job.sh", SOURCING)) == ["REC001"]
    (editor.folder / "memory.sh").write_text(MENDED)
    change = types.FileEvent(editor.uri("memory.sh"), types.FileChangeType.Changed)
    editor.client.workspace_did_change_watched_files(types.DidChangeWatchedFilesParams([change]))
    await editor.shown("job.sh", 0)


async def test_a_script_becomes_a_job_by_what_it_sources(editor):
    (editor.folder / "launch.sh").write_text("")
    assert await editor.check("job.sh", 'source "$(dirname "$0")/launch.sh"\n') == []
    editor.type("launch.sh", FAULTY)
    assert codes(await editor.shown("job.sh", 1)) == ["PAR002"]


async def test_a_parent_need_not_be_a_whole_job(editor):
    parent = "tensor_model_parallel_size: 2\nnum_attention_heads: 16\n"
    (editor.folder / "base.yaml").write_text(parent)
    child = "# moeconf: --gpus 8\nnum_layers: 8\nhidden_size: 1024\ndefaults:\n  - base\n"
    assert await editor.check("job.yaml", child) == []
    assert await editor.check("base.yaml", parent) == []
    editor.type("base.yaml", parent + "hidden_dropout: 2\n")
    [found] = await editor.shown("job.yaml", 1)
    assert editor.underlined("job.yaml", found) == "- base"


async def test_a_partial_check_says_so_until_an_option_settles_it(editor):
    bare = FLAT.partition("\n")[2]
    [note] = await editor.check("job.yaml", bare)
    assert (note.code, note.severity) == ("partial", types.DiagnosticSeverity.Information)
    assert "give the GPU count with --gpus" in note.message
    assert await editor.check("job.yaml", FLAT) == []


async def test_a_bad_comment(editor):
    [found] = await editor.check("job.yaml", FLAT.replace("--gpus", "--gpsu"))
    assert editor.underlined("job.yaml", found) == "--gpsu 8"


async def test_the_project_file_saved_and_unsaved(editor):
    (editor.folder / "moeconf.toml").write_text('gpus = 8\nexclude = ["old.sh"]\n')
    assert await editor.check("job.yaml", FLAT.partition("\n")[2]) == []
    assert await editor.check("old.sh", FAULTY) == []
    editor.close("old.sh")
    assert await editor.check("ci.sh", "make test\n") == []

    editor.type("moeconf.toml", "\ngpsu = 8\n")
    [found] = await editor.shown("job.yaml", 1)
    assert found.message.startswith("moeconf.toml:2: ")
    assert await editor.check("ci.sh", "make lint\n") == []
    editor.type("moeconf.toml", "gpus = 16\n")
    await editor.shown("job.yaml", 0)
    await editor.shown("moeconf.toml", 0)


async def test_a_finding_of_one_release_names_it(editor):
    text = FLAT.replace("8", "8 --megatron 0.16 --megatron 0.20", 1) + "hidden_dropout: 2\n"
    [shared] = await editor.check("job.yaml", text)
    assert not shared.message.startswith("on Megatron")
    found = await editor.check("job.yaml", text + "moe_flex_dispatcher_num_sms: 8\n")
    starts = [each.message.partition(":")[0] for each in found if each.code != shared.code]
    assert starts == ["on Megatron 0.16", "on Megatron 0.20"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("empty.sh", ""),
        ("build.sh", "#!/bin/bash\nmake all\npython setup.py --lr 3\n"),
        ("half.sh", 'if [ "$1\n'),
        ("ci.yaml", "on: push\njobs:\n  test:\n    runs-on: ubuntu-latest\n"),
        ("half.yaml", "services: [\n"),
        ("package.json", '{"name": "site"}'),
        ("config.json", '{"model_type": "qwen3_moe", "hidden_size": 2048}'),
        ("pyproject.toml", '[project]\nname = "megatron-tools"\n'),
        ("fsdp.sh", "python3 -m verl.trainer.main_ppo data.train_batch_size=8\n"),
    ],
)
async def test_silence_on_what_is_no_megatron_job(editor, name, text):
    assert await editor.check(name, text) == []
    assert await editor.completions(name, text + "\n--|") == {}


async def test_a_comment_cannot_read_the_protocol(editor):
    for model in ("-", "/dev/stdin"):
        assert errors(await editor.check("job.yaml", FLAT.replace("8", f"8 --model {model}", 1)))


@pytest.mark.parametrize(("name", "text"), [("a.sh", SCRIPT), ("b.sh", VERL), ("c.yaml", FLAT)])
async def test_half_typed_text(editor, name, text):
    rng = random.Random(0)
    for _ in range(8):
        cut = rng.randrange(len(text))
        typed = text[:cut] + rng.choice(['"', "$(", "[", "{", "--", ": "])
        rest = rng.choice(["", text[cut:]])
        assert "failed" not in codes(await editor.check(name, typed + rest))
        await editor.hover(name, f"{typed}|{rest}")
