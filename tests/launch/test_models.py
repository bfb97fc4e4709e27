"""Fixed shapes, rotary settings and model classes, beyond the examples that the rules declare."""

import pytest

from moeconf import validate
from moeconf.rules.command_line.declare import EXAMPLE_FLAGS
from moeconf.rules.declare import EXAMPLE_BASE
from moeconf.rules.edits import CP, EP, TP
from moeconf.rules.launch.examples import DSA, FP8, GDN, MLA, MOE

GRAPHS = {**MOE, "moe_token_dispatcher_type": "alltoall", "cuda_graph_impl": "transformer_engine"}
PADDED = {"moe_expert_capacity_factor": 1.0, "moe_pad_expert_input_to_capacity": True}
MTP = {"mtp_num_layers": 1, "recompute_granularity": "full", "recompute_method": "uniform"}
HYBRID, CUSTOM, JOB = {"is_hybrid_model": True}, {"custom_layer_spec": True}, {"seq_length": 4096}
MROPE = {"position_embedding_type": "mrope", "mrope_section": [11, 11, 10], "kv_channels": 256}
HASHED = {**MOE, "moe_num_hash_layers": 1, "hash_moe_vocab_size": 10}
LOCAL_BIASES = {**MOE, **JOB, "add_bias_linear": True, "transformer_impl": "local"}
GATED = {TP: 4, "num_query_groups": 2, "attention_output_gate": True}
ROPE = "--position-embedding-type rope"


@pytest.mark.parametrize(
    ("edit", "release", "codes"),
    [
        (GRAPHS, "0.16", "SHP502"),
        ({**GRAPHS, "cuda_graph_impl": "local"}, "0.20", "SHP501"),
        ({**GRAPHS, "cuda_graph_impl": "full_iteration"}, "0.20", "SHP501"),
        (
            {**GRAPHS, "cuda_graph_impl": "local", "cuda_graph_scope": "full_iteration"},
            "0.17",
            "SHP502",
        ),
        ({**GRAPHS, **PADDED}, "0.20", ""),
        ({**GRAPHS, "forward_only": True}, "0.20", ""),
        ({**MLA, "rope_type": "rope"}, "0.20", ""),
        ({**MLA, "rotary_percent": 0.5}, "0.20", "ROP502"),
        (MROPE, "0.20", "ROP504"),
        ({**MROPE, **CUSTOM}, "0.20", "ROP505"),
        ({**MROPE, "rotary_percent": 0.25}, "0.20", ""),
        ({**MROPE, "position_embedding_type": "rope"}, "0.20", "ROP503"),
        (HASHED, "0.20", ""),  # moeconf's own layer builds it
        ({**HASHED, **JOB}, "0.21", "CLS501"),
        ({"wide_residual": {"num_streams": 2}, **JOB}, "0.20", "CLS503"),
        ({**MTP, **HYBRID, "recompute_num_layers": 2}, "0.19", "REC505"),
        ({**MTP, **HYBRID, "recompute_num_layers": 2}, "0.21", ""),
        ({**MTP, "recompute_num_layers": 2, "forward_only": True}, "0.20", ""),
        ({**MTP, **CUSTOM, "recompute_num_layers": 1}, "0.18", ""),
        ({**GATED, **CUSTOM}, "0.16", ""),
        ({**MLA, **DSA, **CUSTOM}, "0.17", ""),
        ({**HYBRID, CP: 2, "transformer_impl": "local"}, "0.20", ""),
        ({**GDN, CP: 2, "cp_comm_type": ["allgather"] + ["p2p"] * 7}, "0.20", ""),
        ({**GDN, **FP8, TP: 4}, "0.20", ""),
        ({**GDN, **FP8, TP: 8}, "0.20", "QNT503"),
        (LOCAL_BIASES, "0.20", "MOE511"),
        ({**LOCAL_BIASES, EP: 2}, "0.20", ""),
    ],
)
def test_config(edit, release, codes):
    config = EXAMPLE_BASE | edit | {"megatron_version": release}
    report = validate(config)
    assert [d for d in report.errors if d.origin != "launch"] == []
    assert [d.code for d in report.diagnostics if d.origin == "launch"] == codes.split()
    for found in report.errors:
        assert validate(config | found.fix).ok


@pytest.mark.parametrize(
    ("flags", "codes"),
    [
        ("--rotary-base 1000000", "ROP503"),
        ("--use-rotary-position-embeddings --rotary-base 1000000", ""),
        ("--use-rope-scaling", "ROP510"),
        (f"{ROPE} --rotary-scaling-factor 4", "ROP510"),
        (f"{ROPE} --yarn-beta-fast 16", "ROP510"),
        ("--position-embedding-type yarn --rotary-scaling-factor 4 --yarn-beta-fast 16", ""),
        (f"{ROPE} --multi-latent-attention --use-rope-scaling", "ROP510"),
        (f"{ROPE} --multi-latent-attention --rotary-scaling-factor 40", ""),
        (f"{ROPE} --multi-latent-attention --rotary-scaling-factor 40 --rope-type rope", "ROP510"),
        (f"{ROPE} --multi-latent-attention --rotary-scaling-factor 4 --rope-type rope", "ROP502"),
        (f"{ROPE} --multi-latent-attention --mscale-all-dim 1 --rope-type rope", ""),
    ],
)
def test_rotary_flags(flags, codes, tmp_path):
    path = tmp_path / "command.txt"
    path.write_text(f"{EXAMPLE_FLAGS} --no-rope-fusion {flags}", encoding="utf-8")
    report = validate(path)
    assert report.ok
    assert [d.code for d in report.diagnostics if d.origin == "launch"] == codes.split()
