"""Hybrid and sparse-attention models, against the same models in transformers."""

import torch
import transformers

from moeconf import Environment, explain

PLAIN = {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "ffn_hidden_size": 96,
    "vocab_size": 128,
    "normalization": "RMSNorm",
    "add_bias_linear": False,
    "num_moe_experts": 4,
    "moe_ffn_hidden_size": 32,
    "moe_shared_expert_intermediate_size": 32,
}
THEIRS = {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "intermediate_size": 96,
    "vocab_size": 128,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "tie_word_embeddings": False,
}
LATENT = {"multi_latent_attention": True, "qk_layernorm": True, "q_lora_rank": 24}
GATED = {"gated_linear_unit": True, "activation_func": "silu"}
INDEXER = {"dsa_indexer_n_heads": 2, "dsa_indexer_head_dim": 16, "dsa_indexer_topk": 8}
THEIR_INDEXER = {"index_n_heads": 2, "index_head_dim": 16, "index_topk": 8, "q_lora_rank": 24}


def their_count(model_type, **sizes):
    config = transformers.AutoConfig.for_model(model_type, **THEIRS | sizes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    return sum(weight.numel() for weight in model.parameters())


def our_count(**values):
    return explain(PLAIN | values)["parameters"]["total"]


def test_mamba_hybrid():
    mamba = {"mamba_num_heads": 8, "mamba_head_dim": 16}
    ours = our_count(
        **mamba,
        num_layers=5,
        is_hybrid_model=True,
        hybrid_layer_pattern="ME*M-",
        mamba_state_dim=8,
        mamba_num_groups=2,
    )
    assert ours == their_count(
        "nemotron_h",
        **mamba,
        hybrid_override_pattern="ME*M-",
        ssm_state_size=8,
        n_groups=2,
        num_key_value_heads=4,
        head_dim=16,
        moe_shared_expert_intermediate_size=32,
    )


def test_sparse_attention():
    sizes = {"kv_lora_rank": 16, "v_head_dim": 16}
    ours = our_count(
        **LATENT | GATED | INDEXER | sizes,
        num_layers=3,
        moe_layer_freq=[0, 1, 1],
        experimental_attention_variant="dsa",
        qk_head_dim=16,
        qk_pos_emb_head_dim=8,
    )
    assert ours == their_count(
        "glm_moe_dsa",
        **THEIR_INDEXER | sizes,
        num_hidden_layers=3,
        mlp_layer_types=["dense", "sparse", "sparse"],
        qk_nope_head_dim=16,
        qk_rope_head_dim=8,
    )


def test_compressed_attention_with_hyper_connections():
    ours = our_count(
        **LATENT | GATED | INDEXER,
        num_layers=6,
        is_hybrid_model=True,
        hybrid_layer_pattern="WECEHE",
        csa_compress_ratios=[0, 0, 4, 0, 128, 0],
        experimental_attention_variant="dsv4_hybrid",
        enable_mhc_connections=True,
        v_head_dim=32,
        qk_pos_emb_head_dim=8,
        output_projection_groups=2,
        output_projection_lora_rank=12,
    )
    assert ours == their_count(
        "deepseek_v4",
        **THEIR_INDEXER,
        num_hidden_layers=3,
        compress_ratios=[0, 4, 128],
        num_hash_layers=0,
        intermediate_size=32,  # its other name for the width of an expert
        head_dim=32,
        qk_rope_head_dim=8,
        o_groups=2,
        o_lora_rank=12,
    )


def test_the_pattern_of_a_command_line_places_the_stages():
    flags = """--hybrid-layer-pattern MM*-|M- --pipeline-model-parallel-size 2 --hidden-size 512
        --num-attention-heads 8 --seq-length 512 --max-position-embeddings 512 --bf16
        --micro-batch-size 1 --vocab-size 1024""".split()  # noqa: SIM905
    summary = explain(flags, env=Environment(gpus=2))
    assert [chunks[0]["picture"] for chunks in summary["pipeline"]["stages"]] == ["ESSAD", "SDL"]
    assert "Mamba" in {term["name"] for term in summary["memory"]["terms"]}


def test_a_pattern_of_another_length_gets_no_number():
    summary = explain(PLAIN | {"num_layers": 3, "hybrid_layer_pattern": "ME"})
    assert "layer pattern" in summary["memory"]["unavailable"]
