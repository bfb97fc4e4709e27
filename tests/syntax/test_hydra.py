"""`defaults:` in flat files, and Hydra's grammar of values."""

import pytest

from moeconf import validate
from moeconf.syntax.hydra.values import parse_value
from tests.readers.helpers import DENSE, MOE, assert_values, check, codes, only_error, write

TP, EP = "tensor_model_parallel_size", "expert_model_parallel_size"
GLOBAL = "# @package _global_\n"


@pytest.mark.parametrize(
    ("defaults", "layers"),
    [("[base]", 4), ("[base, _self_]", 4), ("[_self_, base]", 8), ("base.yaml", 4)],
)
def test_later_layers_win(tmp_path, defaults, layers):
    write(tmp_path, DENSE, "base.yaml")
    report = check(tmp_path, f"defaults: {defaults}\nnum_layers: 4\nhydra: {{run: {{dir: .}}}}\n")
    assert report.diagnostics == []
    assert_values(report, num_layers=layers, hidden_size=1024)


@pytest.mark.parametrize(
    ("entry", "header"),
    [
        ("model: small", GLOBAL),
        ("model/small", "# Ours.\n\n" + GLOBAL),
        ("model@_global_: small", ""),
        ("model@_here_: small", "# @package elsewhere\n"),
        ("/model: [small]", GLOBAL),
    ],
)
def test_groups_land_in_their_package(tmp_path, entry, header):
    write(tmp_path, header + DENSE, "model/small.yaml")
    others = "  - optional site: none\n  - data: null\n  - override hydra/launcher: joblib\n"
    assert check(tmp_path, f"defaults:\n  - {entry}\n{others}").config.num_layers == 8


def test_an_outer_file_overrides_an_option(tmp_path):
    write(tmp_path, f"{GLOBAL}{TP}: 2\n", "grid/two.yaml")
    write(tmp_path, f"{GLOBAL}{TP}: 4\n", "grid/four.yaml")
    write(tmp_path, "defaults:\n  - grid: two\n" + DENSE, "base.yaml")
    assert_values(check(tmp_path, "defaults: [base, override grid: four]\n"), **{TP: 4})


def test_findings_point_into_the_file_that_has_the_value(tmp_path):
    base = write(tmp_path, f"{MOE}{EP}: 3\n", "base.yaml")
    found = only_error(check(tmp_path, "defaults: [base]\nnum_layers: 4\n"))
    assert (found.code, found.location[:2]) == ("MOE503", (str(base), 7))
    assert validate(tmp_path / "config.yaml", overrides=found.fix).ok


def test_interpolations_see_the_composed_config(tmp_path):
    write(tmp_path, DENSE + "ffn_hidden_size: ${hidden_size}\n", "base.yaml")
    assert_values(check(tmp_path, "defaults: [base]\nhidden_size: 512\n"), ffn_hidden_size=512)


def test_a_reference_to_the_whole_config_is_a_cycle(tmp_path):
    assert only_error(check(tmp_path, DENSE + "kv_channels: ${.}\n")).code == "FIL006"


def test_a_mapping_named_defaults_is_only_an_anchor(tmp_path):
    assert check(tmp_path, "defaults: &d {bf16: true}\n<<: *d\n" + DENSE).config.bf16


@pytest.mark.parametrize(
    ("defaults", "code", "words"),
    [
        ("[absent]", "FIL001", "absent.yaml"),
        ("[config]", "HYD001", "cycle"),
        ("[3]", "HYD001", "neither"),
        ("[grid: '???']", "HYD001", "command line"),
        (f"[{'optional a: b, ' * 400}]", "FIL004", "names"),
        ("[list]", "HYD001", "no mapping"),
        (f"[{'base, ' * 33}]", "FIL004", "32 files"),
    ],
)
def test_lists_that_cannot_be_composed(tmp_path, defaults, code, words):
    write(tmp_path, DENSE, "base.yaml")
    write(tmp_path, "- 1\n", "list.yaml")
    found = only_error(check(tmp_path, f"num_layers: 2\ndefaults: {defaults}\n"))
    assert (found.code, words in found.message) == (code, True)


def test_32_files_are_within_the_limit(tmp_path):
    write(tmp_path, DENSE, "base.yaml")
    assert check(tmp_path, f"defaults: [{'base, ' * 32}]\n").ok


def test_another_tools_list_is_no_config(tmp_path):
    assert codes(check(tmp_path, "defaults: [absent]\ndataset: a\n").errors) == ["FIL003"]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("8", 8),
        ("1_000", 1000),
        ("010", "010"),
        ("1e-3", 0.001),
        ("TRUE", True),
        ("null", None),
        ("None", "None"),
        ("'8'", "8"),
        ('"Et|(tt|)*3,L"', "Et|(tt|)*3,L"),
        ("[moe, 'mlp', [1]]", ["moe", "mlp", [1]]),
        ("[]", []),
        ("{a: 1, b: {c: [x:y]}}", {"a": 1, "b": {"c": ["x:y"]}}),
        ("[${a.b},${mul:1,2}]", ["${a.b}", "${mul:1,2}"]),
    ],
)
def test_values_of_overrides(text, value):
    parsed = parse_value(text)
    assert (parsed, type(parsed)) == (value, type(value))
