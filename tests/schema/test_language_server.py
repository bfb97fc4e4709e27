"""The committed schema in the real yaml-language-server, over stdio."""

import shutil

import pytest
import yaml

from moeconf.config.catalog import declared
from moeconf.rules import all_rules
from moeconf.rules.reference import examples
from tests.prerequisites import missing
from tests.schema.helpers import DENSE, ROOT, rule_validators
from tests.schema.language_server import SERVER, Editor

COMMENT = "# yaml-language-server: $schema=../schema/moeconf.schema.json\n"
START = COMMENT + yaml.safe_dump(DENSE)
NEXT_LINE = START.count("\n")


@pytest.fixture(scope="module")
def editor():
    if not (SERVER.exists() and shutil.which("node")):
        missing("needs Node.js and yaml-language-server: npm ci --prefix tests/schema")
    editor = Editor(ROOT / "configs")
    try:
        editor.start()
        yield editor
    finally:
        editor.close()


def offered(editor, text):
    return {item["label"] for item in editor.at_cursor("completion", START + text)["items"]}


def test_key_completion(editor):
    keys = offered(editor, "moe_rou|")
    assert {"moe_router_topk", "moe_router_score_function"} <= keys
    assert "moe_router_padding_for_fp8" not in keys  # deprecated


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("moe_token_dispatcher_type: |", {"allgather", "alltoall", "flex"}),
        ("moe_router_dtype: |", {"fp32", "fp64", "null"}),
        ("moe_grouped_gemm: |", {"true", "false"}),
        ("moe_backend:\n  cuda: |", {"auto", "triton", "torch"}),
        # A rule that is being broken neither adds a choice nor hides one.
        ("cpu_offloading: true\nrecompute_granularity: |", {"full", "selective", "null"}),
    ],
)
def test_value_completion(editor, text, values):
    assert offered(editor, text) - {"Default value"} == values


def test_an_unknown_key_is_offered_no_value(editor):
    assert offered(editor, "x-width: 4096\nhidden_dropuot: |") == set()


def test_completion_inside_a_list(editor):
    assert {"moe_act", "core_attn"} <= offered(editor, "recompute_modules:\n  - |")


@pytest.mark.parametrize("line", ["moe_router_t|opk: 2", "moe_token_disp|atcher_type: flex"])
def test_hover(editor, line):
    shown = editor.at_cursor("hover", START + line)["contents"]["value"].replace("\\", "")
    assert " ".join(declared(line.replace("|", "").split(":")[0]).doc.split()) in shown


def test_a_cross_field_diagnostic(editor):
    broken = START + "num_moe_experts: 8\nmoe_router_topk: 1\n"
    [(line, message)], mended = editor.diagnostics(broken, broken + "moe_router_pre_softmax: true")
    assert line == NEXT_LINE + 1
    assert message.startswith("RTR001: ")
    assert message.endswith("Set moe_router_pre_softmax: true.")
    assert mended == []


def test_diagnostics_of_single_keys(editor):
    expected = {
        "hidden_dropuot: 0.0": "CFG001: This key is no field.",
        "hidden_dropuot: 0.0\nx-width: 4096": "CFG001: This key is no field.",
        "hidden_dropuot: 0.0\ncommon: {bf16: true}": "CFG001: This key is no field.",
        "moe_token_dispatcher_type: a2a": '"allgather", "alltoall", "flex"',
        "moe_token_dispatcher_type: 3": "alltoall",
        "recompute_modules: [moe_acts]": "shared_experts",
        "moe_backend: {gpu: triton}": "a mapping from one of cpu, cuda",
        "hidden_dropout: 1.5": "maximum of 1",
        "ffn_hidden_size: wide": "Expected a whole number (at least 1)",
        "ffn_hidden_size: 8.5": "Expected a whole number (at least 1)",
        "bf16: 'true'": "Expected true or false",
        "bf16: 1": "Expected true or false",
        "fp8_interval: 1": "fp8_interval is deprecated",
    }
    reports = editor.diagnostics(*(START + line for line in expected))
    for words, [(line, message)] in zip(expected.values(), reports, strict=True):
        assert line == NEXT_LINE
        assert words in message


def test_valid_files_are_clean(editor):
    texts = [path.read_text(encoding="utf-8") for path in ROOT.glob("configs/*.yaml")]
    texts += [
        START + "ffn_hidden_size: ${hidden_size}\nlayernorm_epsilon: 1e-5\nbf16: ${oc.env:BF16}",
        START + "width: 2048\nffn_hidden_size: ${width}\nnormalization: ${oc.env:NORM}",
        START + "num_moe_experts: 8\nmoe_layer_freq: ([0]*3+[1]*5)",
        START + "x-width: &width 2048\nffn_hidden_size: *width",
        START + "common: &common {moe_router_pre_softmax: true}\n<<: *common\nmoe_router_topk: 1",
    ]
    assert editor.diagnostics(*texts) == [[]] * len(texts)


def test_every_exported_rule_tells_its_examples_apart(editor):
    for index in (0, 1):
        configs = {code: examples(all_rules()[code])[index] for code in rule_validators()}
        texts = [COMMENT + yaml.safe_dump(config) for config in configs.values()]
        for code, report in zip(configs, editor.diagnostics(*texts), strict=True):
            messages = [message for _, message in report if " is deprecated" not in message]
            if index == 0:
                assert any(message.startswith(code) for message in messages), code
            else:
                assert messages == [], code
