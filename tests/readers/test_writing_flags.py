"""Flags written from a config: what they say, and what Megatron makes of them."""

import dataclasses
import shlex
from pathlib import Path

import pytest

from moeconf import validate
from moeconf.cli import main
from moeconf.config.patterns import parse_pattern
from moeconf.config.versions import MINORS
from moeconf.flags.writing import as_flags
from moeconf.readers.huggingface.families import FAMILIES
from moeconf.releases import release
from tests.readers.families import sizes_alone
from tests.readers.helpers import FILES, MOE, write
from tests.readers.oracle import TARGET, ask_megatron, differences

CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))
MODELS = sorted((FILES / "huggingface").iterdir())
SMALL = {"num_layers": 12, "hidden_size": 1024, "num_attention_heads": 16}
BATCH = {"seq_length": 1024, "micro_batch_size": 1, "global_batch_size": 8192}
LARGE = dataclasses.replace(TARGET, gpus=1024)
SET_BY_THE_SCRIPT = {
    "deallocate_pipeline_outputs",
    "hash_moe_vocab_size",
    "pipeline_dtype",
    "max_seq_length_per_sample",
}
SPELT_OTHERWISE = {"use_cpu_initialization": (None, False), "cp_comm_type": ("p2p", None)}


def written(fields, version="0.20"):
    report = validate(SMALL | fields | {"megatron_version": version})
    return as_flags(report.config.to_dict(), release(version).flags, fields)


def round_trip(path, version, overrides=BATCH, env=LARGE):
    """What no flag gives, and how Megatron's config from the flags differs from ours."""
    ours = validate(path, overrides=overrides | {"megatron_version": version})
    if not ours.ok:
        return {}, [found.message for found in ours.errors]
    line = as_flags(ours.config.to_dict(), release(version).flags)
    theirs = ask_megatron(line.words, env)
    if isinstance(theirs, str):
        return line.inexpressible, theirs
    known = SET_BY_THE_SCRIPT | line.inexpressible.keys()
    return line.inexpressible, {
        name: pair
        for name, pair in differences(theirs, ours.values).items()
        if name not in known and pair != SPELT_OTHERWISE.get(name)
    }


@pytest.mark.usefixtures("megatron")
@pytest.mark.parametrize("path", CONFIGS + MODELS, ids=lambda path: path.name)
def test_megatron_builds_the_same_config_from_the_flags(path):
    inexpressible, differing = round_trip(path, "0.20")
    assert differing == {}
    assert inexpressible.keys() <= {"beta_fast", "beta_slow"}


@pytest.mark.usefixtures("megatron")
@pytest.mark.parametrize("name", FAMILIES)
def test_megatron_builds_each_family_from_the_flags(name):
    assert round_trip(sizes_alone(name), "0.20") == ({}, {})


YARN_SIZES = {"yarn_rotary_scaling_factor", "yarn_correction_range_round_to_int"}
# Without latent attention, the command line takes YaRN from 0.18 on, and its sizes from 0.19.
WITHOUT_A_FLAG = {
    ("gpt-oss-20b", "0.16"): YARN_SIZES | {"position_embedding_type"},
    ("gpt-oss-20b", "0.17"): YARN_SIZES | {"position_embedding_type"},
    ("gpt-oss-20b", "0.18"): YARN_SIZES,
}


@pytest.mark.parametrize("version", MINORS)
@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.name)
def test_every_release_expresses_the_shipped_configs_or_names_what_it_cannot(path, version):
    values = validate(path, overrides={"megatron_version": version}).config.to_dict()
    line = as_flags(values, release(version).flags)
    assert line.inexpressible.keys() == WITHOUT_A_FLAG.get((path.stem, version), set())
    assert validate(line.words, overrides={"megatron_version": version}).ok


@pytest.mark.parametrize(
    ("fields", "flags"),
    [
        ({"num_query_groups": 4}, "--group-query-attention --num-query-groups 4"),
        ({"num_query_groups": 16}, ""),
        ({"rotary_base": 1e6}, "--rotary-base 1000000"),
        ({"window_size": [127, 0]}, "--window-size 127,0"),
        ({"params_dtype": "bfloat16"}, "--bf16"),
        ({"expert_tensor_parallel_size": 1}, ""),
        ({"use_distributed_optimizer": False}, ""),
        ({"persist_layer_norm": True}, ""),
        ({"share_embeddings_and_output_weights": False}, "--untie-embeddings-and-output-weights"),
        (
            {"recompute_modules": ["mlp", "layernorm"], "recompute_granularity": "selective"},
            "--recompute-modules mlp layernorm",
        ),
        (
            {"yarn_rotary_scaling_factor": 4.0, "position_embedding_type": "yarn"},
            "--rotary-scaling-factor 4.0",
        ),
        (
            {
                "pipeline_model_parallel_layout": [
                    ["embedding", *["decoder"] * 7],
                    [*["decoder"] * 5, "loss"],
                ],
                "pipeline_model_parallel_size": 2,
                "pipeline_dtype": "float32",
            },
            "--pipeline-model-parallel-layout Ettttttt|tttttL",
        ),
    ],
)
def test_the_flags_of_a_field(fields, flags):
    line = written(fields)
    assert " ".join(map(" ".join, line.by_field.get(next(iter(fields)), []))) == flags
    assert line.inexpressible == {}


@pytest.mark.parametrize(
    ("fields", "version"),
    [
        ({"softmax_scale": 0.1}, "0.20"),
        ({"activation_func": "relu"}, "0.20"),
        ({"gated_linear_unit": True}, "0.20"),
        ({"rotary_base": 10.5}, "0.20"),
        ({"deallocate_pipeline_outputs": False}, "0.20"),
        ({"position_embedding_type": "yarn"}, "0.16"),
        ({"yarn_correction_range_round_to_int": False}, "0.18"),
    ],
)
def test_what_flags_cannot_express_is_named(fields, version):
    assert written(fields, version).inexpressible == fields


@pytest.mark.parametrize(
    "pattern", ["([0]*3+[1]*9)", "([1,1,0]*4)", "([0]+[1,1,0]*3+[1]*2)", "([1]*11+[0])"]
)
def test_patterns_are_short(pattern):
    line = written({"num_moe_experts": 4, "moe_layer_freq": parse_pattern(pattern)})
    [[_, text]] = line.by_field["moe_layer_freq"]
    assert parse_pattern(text) == parse_pattern(pattern)
    assert len(text) <= len(pattern)


def test_resolve_prints_flags_for_a_shell_and_its_notes_apart(tmp_path, capsys):
    path = write(tmp_path, MOE + "moe_layer_freq: '[0]+[1]*7'\nsoftmax_scale: 0.1\n")
    assert main(["resolve", str(path), "--format", "args"]) == 0
    out, err = capsys.readouterr()
    assert "--moe-layer-freq '([0]+[1]*7)' \\\n" in out
    assert validate(shlex.split(out.replace("\\\n", ""))).values["num_moe_experts"] == 8
    assert "no flag of Megatron 0.20 gives softmax_scale: 0.1" in err
    assert "rope is assumed" in err
    assert "does not ask for --no-gradient-accumulation-fusion" in err
    assert "--max-position-embeddings" in err
