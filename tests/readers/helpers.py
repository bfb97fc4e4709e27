"""Small configs as text and as files, and ways to check them."""

import json
from pathlib import Path

import pytest
import yaml

from moeconf import Environment, validate
from moeconf.readers.spelling import lines_to_paste
from moeconf.rules import rules_in

DENSE = "num_layers: 8\nhidden_size: 1024\nnum_attention_heads: 16\n"
MOE = DENSE + "num_moe_experts: 8\nmoe_ffn_hidden_size: 512\nadd_bias_linear: false\n"
QWEN3_MOE = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 12,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "num_experts": 24,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 256,
    "norm_topk_prob": True,
    "vocab_size": 32000,
    "torch_dtype": "bfloat16",
}

FILES = Path(__file__).parent / "files"
ANSWERS = yaml.safe_load((FILES / "answers.yaml").read_text())
FLAG_RULES = [rule for rule in rules_in("flags") if rule.bad]


def files(*folders):
    """Parameters `path, answer` for each file in the folders."""
    paths = [path for folder in folders for path in sorted((FILES / folder).iterdir())]
    names = [path.relative_to(FILES).as_posix() for path in paths]
    return [pytest.param(FILES / name, ANSWERS[name], id=name) for name in names]


def write(folder, content, name="config.yaml"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict):
        content = json.dumps(content, indent=2)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def check(folder, content, name="config.yaml", *, overrides=None, model=None, **env):
    path = write(folder, content, name)
    return validate(path, env=Environment(**env), overrides=overrides, model=model)


def pasted(checked, edit, job=None):
    """The lines that would be printed for an edit."""
    return lines_to_paste(checked.fixes.changes(edit, job))


def codes(diagnostics):
    return [found.code for found in diagnostics]


def only_error(report):
    assert len(report.errors) == 1, report.errors
    assert report.config is None
    return report.errors[0]


def assert_values(report, **expected):
    found = {name: report.values.get(name, "absent") for name in expected}
    assert found == expected, {name: found[name] for name in found if found[name] != expected[name]}
