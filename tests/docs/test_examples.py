"""The manual's examples run and print what it shows. docs/development.md has the conventions."""

import doctest
import json
import re
import shlex
import shutil
from pathlib import Path
from unittest import SkipTest

import pytest
import yaml
from sybil import Sybil
from sybil.example import SybilFailure
from sybil.parsers.markdown import CodeBlockParser, PythonCodeBlockParser, SkipParser

from tests.docs.pages import ROOT, each_page, moeconf

# The blocks of these pages are excerpts, not programs.
EXCERPTS = {"extending.md", "kernels.md", "performance.md", "rules.md"}
REASONS_TO_SKIP = {"needs a GPU", "needs several ranks", "needs a running job"}
QWEN3 = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "vocab_size": 151936,
}
TRAIN_SH = """\
#!/bin/bash
#SBATCH --nodes 1
source model.sh
TP=1 PP=2
EP=8
torchrun --nnodes $SLURM_NNODES --nproc_per_node 8 pretrain_gpt.py "${MODEL[@]}" \\
    --tensor-model-parallel-size $TP --pipeline-model-parallel-size $PP \\
    --expert-model-parallel-size $EP
"""
MODEL_SH = """\
MODEL=(--num-layers 8 --hidden-size 1024 --num-attention-heads 16 --swiglu --disable-bias-linear
    --num-experts 8 --moe-ffn-hidden-size 512 --moe-grouped-gemm
    --seq-length 4096 --max-position-embeddings 4096 --micro-batch-size 1)
"""


def save_file(example):
    named = re.match(r"# (\S+\.yaml)\n", example.parsed)
    if not named:
        return "A YAML block begins with its file's name, such as `# job.yaml`."
    name = named[1]
    yaml.safe_load(str(example.parsed))
    Path(name).write_text(example.parsed, "utf-8")
    later = example.document.text[example.end :]
    belongs_to_another_tool = name.startswith(".")
    if not belongs_to_another_tool and not re.search(rf"(?m)^\$ .* {re.escape(name)}", later):
        return f"No later command checks {name}."
    return None


def save_script(example):
    if named := re.match(r"# (\S+\.sh)\n", example.parsed):
        Path(named[1]).write_text(example.parsed, "utf-8")


def shows(shown, printed):
    if printed.startswith("{"):
        shown, printed = ("".join(text.split()) for text in (shown, printed))
    # A line of dots stands for any number of lines, none included.
    return doctest.OutputChecker().check_output(
        shown.replace("\n...\n", "\n..."), printed, doctest.ELLIPSIS
    )


def run_commands(example):
    before, *commands = re.split(r"(?m)^\$ ", example.parsed)
    if before:
        return "A console block begins with a command."
    for command in commands:
        line, _, shown = command.partition("\n")
        line, _, output_file = line.partition(" > ")
        program, *arguments = shlex.split(line, comments=True)
        if program != "moeconf":
            return f"Only moeconf is run, not {program}."
        status, printed = moeconf(arguments, output_file)
        if not shows(shown, printed):
            return f"$ {line}\n{printed}"
        if bool(status) != bool(re.search(r': error [A-Z]{3}\d{3}|"ok": false', shown)):
            return f"$ {line}\nexits with {status}, which the page does not show"
    return None


def run_page(page):
    parsers = [
        PythonCodeBlockParser(doctest_optionflags=doctest.ELLIPSIS),
        CodeBlockParser("yaml", save_file),
        CodeBlockParser("sh", save_script),
        CodeBlockParser("console", run_commands),
        SkipParser(),
    ]
    skipped_for = set()
    for example in Sybil(parsers).parse(page).examples():
        try:
            example.evaluate()
        except SkipTest as reason:
            skipped_for.add(str(reason))
    assert skipped_for <= REASONS_TO_SKIP


@pytest.fixture(autouse=True)
def readers_folder(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    (tmp_path / "Qwen3-30B-A3B").mkdir()
    (tmp_path / "Qwen3-30B-A3B/config.json").write_text(json.dumps(QWEN3, indent=2))
    (tmp_path / "train.sh").write_text(TRAIN_SH)
    (tmp_path / "model.sh").write_text(MODEL_SH)
    monkeypatch.chdir(tmp_path)


@each_page(but=EXCERPTS)
@pytest.mark.filterwarnings("error::moeconf.ConfigWarning")
def test_the_examples_run(page):
    run_page(page)


@pytest.mark.parametrize(
    "block",
    [
        "python\n>>> 1 + 1\n3",
        "yaml\nnum_layers: 2",
        "yaml\n# unchecked.yaml\nnum_layers: 2",
        "console\n$ moeconf validate configs/tiny.yaml\nconfigs/tiny.yaml: failed\n...",
        "console\n$ moeconf validate configs/tiny.yaml --set num_layers=0\n...",
        'console\n$ moeconf validate configs/tiny.yaml --format json\n{"files": []}',
    ],
    ids=["result", "unnamed file", "unchecked file", "output", "hidden error", "JSON"],
)
def test_a_wrong_example_fails(block, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"```{block}\n```\n")
    with pytest.raises(SybilFailure):
        run_page(page)
