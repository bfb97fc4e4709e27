import json
import pickle

import pytest
import yaml
from omegaconf import OmegaConf

from moeconf import ConfigError, ConfigWarning, MoEConfig, TransformerConfig, load, validate
from tests.readers.helpers import (
    DENSE,
    MOE,
    QWEN3_MOE,
    assert_values,
    check,
    codes,
    only_error,
    write,
)

CLEAN = (
    MOE + "moe_aux_loss_coeff: 0.001\nmoe_grouped_gemm: true\nmoe_layer_freq: [0,0,1,1,1,1,1,1]\n"
)
AS_PEOPLE_SAVE_IT = {
    "bom": b"\xef\xbb\xbf" + CLEAN.encode(),
    "utf-16": CLEAN.encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "exponent": CLEAN.replace("0.001", "1e-3"),
    "True": CLEAN.replace("true", "True"),
    "yes": CLEAN.replace("true", "yes").replace("false", "no"),
    "quoted number": CLEAN.replace("1024", '"1024"'),
    "pattern": CLEAN.replace("[0,0,1,1,1,1,1,1]", "([0]*2+[1]*6)"),
    "trailing document": f"---\n{CLEAN}---\n# nothing more\n",
    "anchor": CLEAN.replace("num_layers: 8", "num_layers: &n 8").replace(
        "experts: 8", "experts: *n"
    ),
    "merge": "base: &base {num_layers: 2, hidden_size: 1024}\n<<: *base\n"
    + CLEAN.replace("hidden_size: 1024\n", "", 1),
    "json with tabs": json.dumps({"$schema": "x.json"} | yaml.safe_load(CLEAN), indent="\t"),
    "helper key": "width: 1024\n" + CLEAN.replace("1024", "${width}"),
}


@pytest.mark.parametrize("content", AS_PEOPLE_SAVE_IT.values(), ids=AS_PEOPLE_SAVE_IT)
def test_ordinary_files_mean_the_same(tmp_path, content):
    assert check(tmp_path, content).config == MoEConfig(**yaml.safe_load(CLEAN))


def test_merges_take_yamls_precedence(tmp_path):
    text = "_a: &a {num_layers: 2}\n_b: &b {num_layers: 4, hidden_size: 64}\n<<: [*a, *b]\n"
    report = check(tmp_path, text + "num_attention_heads: 4\n")
    assert_values(report, num_layers=2, hidden_size=64)


def test_a_finding_points_at_its_key(tmp_path):
    found = only_error(check(tmp_path, MOE + "\n# routing\nmoe_token_dispatcher_type: a2a\n"))
    assert found.location == (str(tmp_path / "config.yaml"), 9, 1)
    assert found.fix == {"moe_token_dispatcher_type": "alltoall"}


def test_a_merged_key_is_found_where_it_was_written(tmp_path):
    found = only_error(check(tmp_path, "_base: &base\n  hidden_dropout: 2\n<<: *base\n" + DENSE))
    assert found.location[1:] == (2, 3)


def test_a_duplicate_key_names_both_lines(tmp_path):
    found = only_error(check(tmp_path, DENSE + "num_layers: 8\n"))
    assert (found.code, found.location.line, found.fields) == ("FIL005", 4, ("num_layers",))
    assert "line 1" in found.message


def test_a_misspelt_field_is_no_helper_even_with_an_anchor(tmp_path):
    report = check(tmp_path, DENSE + "hidden_dropuot: &p 0.0\nattention_dropout: *p\n")
    assert "hidden_dropout" in only_error(report).hint


def test_an_octal_number_draws_a_warning(tmp_path):
    report = check(tmp_path, DENSE.replace("8", "012"))
    assert (codes(report.diagnostics), report.values["num_layers"]) == (["FIL009"], 10)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("${hidden_size}", 1024),
        ("${.hidden_size}", 1024),
        ("${oc.env:WIDTH}", 256),
        ("${WIDTH}", 256),
        ("${oc.env:NOT_SET_ANYWHERE,512}", 512),
        ("${oc.decode:${oc.env:WIDTH}}", 256),
        ("${oc.select:no_such_key,${hidden_size}}", 1024),
        ("${num_layers}0", 80),
        ("${_sizes.ffn[1]}\n_sizes: {ffn: [1, 96]}", 96),
    ],
)
def test_interpolation(tmp_path, monkeypatch, text, expected):
    monkeypatch.setenv("WIDTH", "128")
    report = check(tmp_path, f"{DENSE}ffn_hidden_size: {text}\n", variables={"WIDTH": "256"})
    assert report.config.ffn_hidden_size == expected


def test_variables_fall_back_to_this_process(tmp_path, monkeypatch):
    monkeypatch.setenv("USE_BF16", "true")
    assert check(tmp_path, DENSE + "bf16: ${oc.env:USE_BF16}\n", variables={}).config.bf16 is True


def test_one_unset_variable_is_one_finding(tmp_path):
    text = DENSE + "kv_channels: ${oc.env:NOT_SET_ANYWHERE}\nffn_hidden_size: ${kv_channels}\n"
    found = only_error(check(tmp_path, text))
    assert (found.location.line, found.fields) == (4, ("kv_channels", "ffn_hidden_size"))
    assert "NOT_SET_ANYWHERE" in found.message


@pytest.mark.filterwarnings("ignore")
def test_resolvers_of_the_host_program_are_never_called(tmp_path):
    calls = []
    OmegaConf.register_new_resolver("record", calls.append)
    try:
        report = check(tmp_path, DENSE + "kv_channels: ${record:1}\n")
    finally:
        OmegaConf.clear_resolver("record")
    assert (only_error(report).code, calls) == ("FIL006", [])


def test_overrides_come_before_interpolation_and_derivation(tmp_path):
    report = check(
        tmp_path, DENSE + "ffn_hidden_size: ${hidden_size}\n", overrides={"hidden_size": 512}
    )
    assert_values(report, ffn_hidden_size=512, kv_channels=32)


def test_a_bad_override_is_not_blamed_on_the_file(tmp_path):
    found = only_error(check(tmp_path, DENSE, overrides={"num_layers": "many"}))
    assert found.location is None
    assert "overridden" in found.message


def test_a_model_supplies_what_the_file_leaves_out(tmp_path):
    model = write(tmp_path, QWEN3_MOE, "model/config.json")
    text = "expert_model_parallel_size: 4\nfp16: true\nnum_layers: 2\n"
    report = check(tmp_path, text, model=model.parent)
    assert report.ok
    assert_values(report, num_moe_experts=24, num_layers=2, bf16=False, params_dtype="float16")
    found = only_error(check(tmp_path, "expert_model_parallel_size: 16\n", model=model))
    assert found.location.path.endswith("config.yaml")
    assert "num_experts: 24" in found.message


def test_load_raises_or_warns_with_locations(tmp_path):
    with pytest.raises(ConfigError, match=r"config\.yaml:4:1"):
        load(write(tmp_path, DENSE + "hidden_dropout: 2\n"))
    with pytest.warns(ConfigWarning, match="FIL009") as caught:
        config = load(write(tmp_path, DENSE.replace("8", "012")))
    assert caught[0].filename == __file__
    assert type(config) is TransformerConfig
    assert pickle.loads(pickle.dumps(config)) == config


def test_mappings_are_read_like_files_and_left_unchanged():
    values = yaml.safe_load(DENSE + "ffn_hidden_size: ${hidden_size}\n")
    assert load(values).ffn_hidden_size == load(OmegaConf.create(values)).ffn_hidden_size == 1024
    assert values["ffn_hidden_size"] == "${hidden_size}"
    assert load(QWEN3_MOE).num_moe_experts == 24


@pytest.mark.parametrize("given", [None, 3, [DENSE], OmegaConf.create({"a": "${b}"}), "a\0b"])
def test_validate_reports_what_is_no_config(given):
    assert only_error(validate(given)).code.startswith("FIL")
