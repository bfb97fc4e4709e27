"""Types, coercion, pattern expressions, suggestions and the layout language."""

import enum
import pathlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from omegaconf import OmegaConf

from moeconf import ConfigError, ModelParallelConfig, MoEConfig, TransformerConfig, validate
from moeconf.config.catalog import OWNERS, declared
from moeconf.config.layout import LayoutError, parse_layout
from moeconf.config.patterns import PatternError, parse_pattern
from moeconf.config.suggestions import suggest
from tests.config.corpus import BASE

pytestmark = pytest.mark.filterwarnings("ignore::moeconf.ConfigWarning")


def errors(cls=TransformerConfig, **values):
    with pytest.raises(ConfigError) as raised:
        cls(**BASE | values)
    return raised.value.diagnostics


class Text(str):
    pass


@pytest.mark.parametrize(
    ("name", "given", "held"),
    [
        ("layernorm_epsilon", "1e-3", 0.001),
        ("num_layers", "12", 12),
        ("num_layers", 12.0, 12),
        ("num_layers", np.int64(12), 12),
        ("hidden_dropout", 0, 0.0),
        ("flash_attention_version", "3", 3),
        ("moe_layer_freq", "([0]*2+[1]*3)", [0, 0, 1, 1, 1]),
        ("moe_layer_freq", (0, 1), [0, 1]),
        ("moe_layer_freq", OmegaConf.create([0, 1]), [0, 1]),
        ("window_size", [127, -1], (127, -1)),
        ("params_dtype", torch.bfloat16, "bfloat16"),
        ("activation_func", F.silu, "silu"),
        ("activation_func", F.gelu, "gelu"),
        ("activation_func", F.softplus, F.softplus),
        ("attention_backend", enum.Enum("Backend", "flash").flash, "flash"),
        ("normalization", Text("RMSNorm"), "RMSNorm"),
        ("config_logger_dir", pathlib.PurePosixPath("logs/a"), "logs/a"),
    ],
)
def test_values_are_held_in_one_form(name, given, held):
    value = declared(name).check(given)
    assert (type(value), value) == (type(held), held)


def test_an_own_function_is_not_taken_for_torchs():
    def gelu(x):
        return x

    assert TransformerConfig(**BASE, activation_func=gelu).activation_func is gelu


@pytest.mark.parametrize(
    ("name", "value", "code", "words"),
    [
        ("num_layers", 8.5, "CFG002", "whole number"),
        ("num_layers", True, "CFG002", "not true"),
        ("num_layers", None, "CFG002", "not null"),
        ("num_layers", 100_001, "CFG004", "100,000"),
        ("bf16", "false", "CFG002", "true or false"),
        ("bf16", 1, "CFG002", "true or false"),
        ("hidden_dropout", 1.5, "CFG004", "at most 1"),
        ("hidden_dropout", float("nan"), "CFG004", "finite"),
        ("num_attention_heads", 0, "CFG004", "at least 1"),
        ("tensor_model_parallel_size", 0, "CFG004", "at least 1"),
        pytest.param("hidden_size", 10**5000, "CFG004", "64 bits", id="huge"),
        ("moe_layer_freq", [0, 1, -1], "CFG004", "moe_layer_freq[2]"),
        ("moe_layer_freq", [0, True], "CFG002", "moe_layer_freq[1]"),
        ("moe_layer_freq", "[1]*10**9", "CFG005", "no pattern"),
        ("recompute_modules", "moe", "CFG002", "a list"),
        ("window_size", [1], "CFG002", "a list of 2"),
        ("params_dtype", torch.float64, "CFG003", "float64"),
        ("wide_residual", {}, "CFG004", "num_streams"),
        ("wide_residual", {"num_stream": 2}, "CFG003", "num_streams"),
        ("moe_backend", {"cuda": "trition"}, "CFG003", "moe_backend['cuda']"),
        ("recompute_modules", OmegaConf.create(["${nowhere}"]), "CFG002", "nowhere"),
    ],
)
def test_a_bad_value_is_one_clear_finding(name, value, code, words):
    (found,) = errors(**{name: value})
    assert (found.code, found.origin, found.fields) == (code, "schema", (name,))
    assert words in found.message


def test_interpolations_are_one_error_that_points_to_load():
    (found,) = errors(ffn_hidden_size="${hidden_size}", recompute_modules=["${module}"])
    assert found.fields == ("ffn_hidden_size", "recompute_modules")
    assert "load" in found.hint


@pytest.mark.parametrize(
    ("given", "meant"), [("standard", None), ("AllGather", "allgather"), ("a2a", "alltoall")]
)
def test_a_wrong_dispatcher_gets_the_choices_and_the_likely_one(given, meant):
    (found,) = errors(moe_token_dispatcher_type=given)
    assert "allgather, alltoall, flex" in found.message
    assert found.fix == (meant and {"moe_token_dispatcher_type": meant})
    assert (f"Did you mean {meant}?" in found.hint) if meant else "mean" not in found.hint


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("hidden_dropuot", "hidden_dropout"),
        ("num_experts", "num_moe_experts"),
        ("tensor-model-parallel-size", "tensor_model_parallel_size"),
        ("--disable-bias-linear", "add_bias_linear"),
        ("moe_router_top_k", "moe_router_topk"),
        ("num_hidden_layers", "num_layers"),
        ("num_experts_per_tok", "moe_router_topk"),
        ("num_experts_per_token", "moe_router_topk"),
        ("num_key_value_heads", "num_query_groups"),
        ("intermediate_size", "ffn_hidden_size"),
        ("moe_intermediate_size", "moe_ffn_hidden_size"),
        ("tensor_parallel_size", "tensor_model_parallel_size"),
        ("ep_size", "expert_model_parallel_size"),
        ("train_micro_batch_size_per_gpu", "micro_batch_size"),
        ("learning_rate", None),
        ("", None),
    ],
)
def test_unknown_keys_get_the_field_that_was_meant(key, meant):
    assert suggest(key, OWNERS) == meant


def test_a_misspelt_key_is_one_finding_though_its_field_is_needed():
    for values in (
        {"num_layer": 8, "hidden_size": 64, "num_attention_heads": 4, "num_moe_experts": 4},
        BASE | {"num_experts": 8, "moe_ffn_hidden_size": 64, "expert_model_parallel_size": 2},
    ):
        assert [found.code for found in validate(values, cls=MoEConfig).errors] == ["CFG001"]


def test_fields_of_a_wider_class_are_one_finding_that_names_it():
    (found,) = errors(q_lora_rank=64, kv_lora_rank=64)
    assert found.fields == ("q_lora_rank", "kv_lora_rank")
    assert "multi_latent_attention" in found.hint
    (found,) = errors(ModelParallelConfig)
    assert "TransformerConfig" in found.hint


@pytest.mark.parametrize("text", ["([0]*3+[1]*58)", "2*([1,0]+[1,])", "[1]*(2+3)*2", "[]", "4"])
def test_patterns_mean_what_python_makes_of_them(text):
    assert parse_pattern(text) == eval(text)


@pytest.mark.parametrize(
    "text",
    ["[1]*", "[1]+1", "[[1]]", "[1]*[1]", "[x]", "[1]*999999999", "(" * 999, "__import__('os')"],
    ids=lambda text: text[:16],
)
def test_bad_patterns_are_refused(text):
    with pytest.raises(PatternError):
        parse_pattern(text)


def test_both_forms_of_a_layout_mean_the_same():
    layout = parse_layout("Et*3|(tt|)*29,m|L")
    assert layout.stages == ("Ettt", *["tt"] * 29, "m", "L")
    listed = [["embedding", " Decoder"], [], ["mtp", "loss"]]
    assert parse_layout(listed) == parse_layout("Et||mL")


@pytest.mark.parametrize(
    ("layout", "words"),
    [
        ("Et | tL", "' '"),
        ("E((t)*2|)*2L", "nested"),
        ("E(tt)L", "count"),
        ("Et*999999999L", "limit"),
        ("E(t*99999)*99999L", "limit"),
        ([["E"]], "embedding"),
    ],
)
def test_bad_layouts_are_refused_with_the_cause(layout, words):
    with pytest.raises(LayoutError, match=words):
        parse_layout(layout)
