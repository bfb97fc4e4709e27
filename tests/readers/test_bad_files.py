import random

import pytest

from moeconf import validate
from moeconf.rules.command_line.declare import EXAMPLE_FLAGS
from moeconf.syntax.limits import MAX_BYTES, MAX_DEPTH, MAX_NODES
from tests.readers.helpers import DENSE, MOE, QWEN3_MOE, check, only_error, write


def doubling(first, step):
    return f"k0: {first}\n" + "".join(f"k{n}: {step(n)}\n" for n in range(1, 40))


BAD_FILES = {
    "empty": ("", "FIL003", "is empty"),
    "comments alone": ("# to do\n---\n", "FIL003", "is empty"),
    "binary": (bytes(range(256)), "FIL001", "binary"),
    "latin-1": (DENSE.encode() + b"# caf\xe9\n", "FIL001", "UTF-8"),
    "list": ("- num_layers: 8\n", "FIL003", "a list"),
    "prose": ("hello", "FIL003", "a single value"),
    "two documents": (f"{DENSE}---\n{DENSE}", "FIL003", "second document"),
    "tab": ("num_layers: 8\nwide_residual:\n\tnum_streams: 2\n", "FIL002", "tab"),
    "open bracket": (DENSE + "moe_layer_freq: [0, 1\n", "FIL002", "invalid YAML"),
    "control character": (DENSE + "# \x1b[31m\n", "FIL002", "control character"),
    "python tag": ("a: !!python/object/apply:os.getcwd []\n", "FIL002", "python/object"),
    "false tag": ("num_layers: !!int many\n", "FIL002", "no int"),
    "list as key": ("[a]: 1\n", "FIL002", "a key is itself"),
    "recursive alias": ("a: &a [*a]\n", "FIL002", "inside its own anchor"),
    "cycle": (
        DENSE + "kv_channels: ${ffn_hidden_size}\nffn_hidden_size: ${kv_channels}\n",
        "FIL006",
        "cycle",
    ),
    "open interpolation": (DENSE + "kv_channels: ${hidden_size\n", "FIL006", "no valid"),
    "script": ("#!/bin/bash\ntorchrun pretrain_gpt.py\n", "FIL007", "no Megatron launch"),
    "script without #!": (
        "export TP=2\nARGS=(\n --verbose\n)\n",
        "FIL007",
        "no Megatron launch",
    ),
    "open quote": ("--num-layers 8 --split '99,1\n", "FIL002", "quote"),
    "too large": (DENSE + "#" * MAX_BYTES, "FIL004", "2 MiB"),
    "too deep": ("a: " + "[" * 100_000, "FIL004", f"{MAX_DEPTH} levels"),
    "too deep by aliases": (
        "k0: &k0 []\n" + "".join(f"k{n}: &k{n} [*k{n - 1}]\n" for n in range(1, 99)),
        "FIL004",
        f"{MAX_DEPTH} levels",
    ),
    "too many nodes": ("a: [" + "1," * MAX_NODES + "]", "FIL004", "200,000 nodes"),
    "alias bomb": (
        doubling("&k0 []", lambda n: f"&k{n} [*k{n - 1}, *k{n - 1}]"),
        "FIL004",
        "nodes",
    ),
    "long text by aliases": (f"a: &a {'x' * 100_000}\nb: [{'*a,' * 99}]", "FIL004", "2 MiB"),
    "list bomb": (doubling("[]", lambda n: [f"${{k{n - 1}}}"] * 2), "FIL004", "200,000 nodes"),
    "text bomb": (doubling("x", lambda n: f"${{k{n - 1}}}" * 2), "FIL004", "2 MiB"),
    "deep interpolation": ("a: " + "${" * 999 + "b" + "}" * 999, "FIL004", "levels"),
    "too many words": ("--bf16 " * (MAX_NODES + 1), "FIL004", "200,000 nodes"),
    "long chain": ("".join(f"k{n}: ${{k{n + 1}}}\n" for n in range(500)), "FIL004", "levels"),
    "long interpolation": (DENSE + "a: " + "${num_layers}" * 9999, "FIL004", "characters"),
    "too many keys": ("".join(f"k{n}: 1\n" for n in range(5000)), "FIL003", "5,000 keys"),
    "too many layers": (DENSE.replace("8", "100001"), "CFG004", "100,000"),
    "pattern bomb": (MOE + "moe_layer_freq: ([1]*99999)*99999\n", "CFG005", "100,000"),
    "pattern bomb in a flag": (EXAMPLE_FLAGS + " --moe-layer-freq [1]*999999", "ARG003", "100,000"),
    "code as a pattern": (MOE + "moe_layer_freq: \"[__import__('os')]\"\n", "CFG005", "no pattern"),
    "layers of a model": (QWEN3_MOE | {"num_hidden_layers": 10**9}, "HFC002", "100,000"),
}


@pytest.mark.parametrize(("content", "code", "cause"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file_gets_one_line_of_cause(tmp_path, content, code, cause):
    found = only_error(check(tmp_path, content))
    assert found.code == code
    assert cause in found.message
    assert "\n" not in found.message


@pytest.mark.parametrize("name", ["missing.yaml", "."])
def test_a_path_that_is_no_file(tmp_path, name):
    assert only_error(validate(tmp_path / name)).code == "FIL001"


def test_nesting_up_to_the_limit_is_read(tmp_path):
    nested = "[" * (MAX_DEPTH - 1) + "]" * (MAX_DEPTH - 1)
    assert only_error(check(tmp_path, f"{DENSE}kv_channels: {nested}")).code == "CFG002"


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("moe_layer_freq: [0]*2+[1]*6", "parentheses"),
        ("kv_channels=64\nbf16: true", "a colon"),
        ("```", "Markdown"),
        ("bf16:\xa0true\nfp16: false", "no-break"),
    ],
)
def test_common_slips_get_their_own_hint(tmp_path, line, advice):
    found = only_error(check(tmp_path, f"{MOE}{line}\n"))
    assert found.location.line == 7
    assert advice in found.hint


SEEDS = [
    MOE + "kv_channels: ${oc.select:num_layers,4}\n_a: &a {bf16: true}\n<<: *a\n",
    EXAMPLE_FLAGS + " --hybrid-layer-pattern 'ME|M*/E' --pipeline-model-parallel-size 2",
    "ENV_VARS:\n  A: 1\nMODEL_ARGS:\n  --num-layers: ${A}\n  --swiglu: true\n  --spec: [a b]\n",
    str(QWEN3_MOE),
    'model_name_or_path: a\ncutoff_len: 8\nextra_config: \'{"model.fp8": "hybrid"}\'\n',
    "model:\n  _target_: a\n  params_dtype: {_target_: torch.half}\nmixed_precision: bf16_mixed\n",
]
SPLINTERS = [*"[]{}:,'\"\\\n\t#&*!|-0 ", "${", "null", "true", "[]", "{}", "-1", ".nan", "9" * 30]


def test_damaged_files_never_raise(tmp_path):
    rng = random.Random(0)
    for _ in range(600):
        text = rng.choice(SEEDS)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(SPLINTERS) + text[at + rng.choice([0, 1, 4]) :]
        report = validate(write(tmp_path, text))
        assert report.ok or all(found.message and found.hint for found in report.errors), text
