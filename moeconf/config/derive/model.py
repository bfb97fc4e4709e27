"""Widths and attention settings."""

from moeconf.config.derive.step import derives
from moeconf.config.subject import Subject, Unknown


@derives("ffn_hidden_size")
def mlp_width(c: Subject) -> None:
    if c.ffn_hidden_size is None:
        c.ffn_hidden_size = 4 * c.hidden_size


@derives("kv_channels")
def head_width(c: Subject) -> None:
    if c.kv_channels is None:
        if c.hidden_size < c.num_attention_heads:
            raise Unknown("num_attention_heads")
        c.kv_channels = c.hidden_size // c.num_attention_heads


@derives("num_query_groups")
def one_group_per_head(c: Subject) -> None:
    if c.num_query_groups is None:
        c.num_query_groups = c.num_attention_heads


def is_gated_delta_net(c: Subject) -> bool:
    return c.experimental_attention_variant in ("gdn", "gdn2", "gated_delta_net")


@derives("experimental_attention_variant", since="0.20")
def gated_delta_net_is_gdn(c: Subject) -> None:
    if c.experimental_attention_variant == "gated_delta_net":
        c.experimental_attention_variant = "gdn"


@derives("dsa_kernel_backend")
def sparse_attention_kernels(c: Subject) -> None:
    if c.dsa_kernel_backend is None:
        hybrid = c.experimental_attention_variant == "dsv4_hybrid"
        c.dsa_kernel_backend = "cudnn" if hybrid else "none"


@derives(
    "dsa_indexer_n_heads",
    "dsa_indexer_head_dim",
    "dsa_indexer_rotate_activation",
    "dsa_kernel_backend",
    since="0.21",
)
def simplified_indexer_mirrors_the_key_head(c: Subject) -> None:
    if c.dsa_indexer_mode == "simplified" and c.experimental_attention_variant == "dsa":
        c.dsa_indexer_n_heads = c.dsa_indexer_n_heads or 1
        c.dsa_indexer_head_dim = c.dsa_indexer_head_dim or c.kv_channels
        c.dsa_indexer_rotate_activation = False
        if c.dsa_kernel_backend == "none":
            c.dsa_kernel_backend = "min-memory-triton"


@derives("batch_invariant_backend", since="0.21")
def deepgemm_runs_as_te_native(c: Subject) -> None:
    if c.batch_invariant_backend == "deepgemm" and c.batch_invariant_mode:
        c.batch_invariant_backend = "te_native"


@derives("hetereogenous_dist_checkpoint")
def dsv4_layers_differ(c: Subject) -> None:
    if not c.hetereogenous_dist_checkpoint and c.experimental_attention_variant == "dsv4_hybrid":
        c.hetereogenous_dist_checkpoint = True


@derives("attention_softmax_in_fp32")
def layer_scaling_needs_fp32(c: Subject) -> None:
    if not c.attention_softmax_in_fp32 and c.apply_query_key_layer_scaling:
        c.attention_softmax_in_fp32 = True


@derives("no_rope_freq")
def no_rope_pattern(c: Subject) -> None:
    period = c.no_rope_freq
    if period and isinstance(period, int):
        if c.num_layers % period:
            raise Unknown("no_rope_freq")
        c.no_rope_freq = ([0] * (period - 1) + [1]) * (c.num_layers // period)


@derives("recompute_modules")
def attention_is_recomputed_by_default(c: Subject) -> None:
    if c.recompute_modules is None:
        c.recompute_modules = ["core_attn"]


@derives("attention_latent_norm_epsilon", scope="mla")
def latent_norms_inherit_epsilon(c: Subject) -> None:
    if c.attention_latent_norm_epsilon is None:
        c.attention_latent_norm_epsilon = c.layernorm_epsilon


@derives("qk_head_dim", "kv_lora_rank", scope="mla")
def dsv4_head_widths(c: Subject) -> None:
    if c.experimental_attention_variant == "dsv4_hybrid":
        if c.v_head_dim <= c.qk_pos_emb_head_dim:
            raise Unknown("v_head_dim")
        c.qk_head_dim = c.kv_lora_rank = c.v_head_dim - c.qk_pos_emb_head_dim
