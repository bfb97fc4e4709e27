"""Rules about the flags that describe the model."""

from moeconf.flags.arguments import Arguments
from moeconf.flags.fields import wide_residual_controls
from moeconf.flags.hybrid import parse_hybrid
from moeconf.rules.command_line.declare import Messages, flag_rule, listed

_HYBRID = "--hybrid-layer-pattern"


@flag_rule("ARG101", "Keep one of the two.", "--encoder-num-layers 8")
def size_given_twice(a: Arguments) -> Messages:
    """The encoder flags are other names for the same sizes, and Megatron takes one name only."""
    if a.encoder_num_layers is not None and (a.num_layers is not None or a.hybrid):
        yield "--encoder-num-layers is given beside another source of the layer count"
    if a.encoder_seq_length is not None and a.seq_length is not None:
        yield "--encoder-seq-length is given beside --seq-length"


@flag_rule("ARG102", "Raise --max-position-embeddings.", "--seq-length 2048", until="0.20")
def sequence_outruns_positions(a: Arguments) -> Messages:
    """Megatron wants room for every position of a sequence, even with rotary embeddings."""
    yield from _too_few_positions(a)


@flag_rule("ARG117", "Raise --max-position-embeddings.", "--seq-length 2048", since="0.21")
def sequence_outruns_learned_positions(a: Arguments) -> Messages:
    """A table of learned position embeddings needs a row for every position of a sequence."""
    if a.position_embedding == "learned_absolute":
        yield from _too_few_positions(a)


def _too_few_positions(a: Arguments) -> Messages:
    lengths = (a.sequence_length, a.decoder_seq_length, a.max_seq_length_per_sample)
    longest = max(length or 0 for length in lengths)
    if a.max_position_embeddings is not None and a.max_position_embeddings < longest:
        yield f"--max-position-embeddings {a.max_position_embeddings} is below the length {longest}"


@flag_rule(
    "ARG103",
    "Give --kv-channels, or change the heads.",
    "--num-attention-heads 24",
    covers=("ATT504",),
    topic="sizes",
)
def head_size_is_no_whole_number(a: Arguments) -> Messages:
    """Without --kv-channels a head gets an equal share of the hidden size, which must be exact."""
    if a.kv_channels is None and (a.hidden_size or 0) % (a.num_attention_heads or 1):
        yield f"a hidden size of {a.hidden_size} does not divide into {a.num_attention_heads} heads"


@flag_rule("ARG104", "Keep one activation.", "--swiglu --squared-relu")
def two_activations(a: Arguments) -> Messages:
    """A model has one activation function."""
    if a.swiglu and (others := a.flags_set("squared_relu", "quick_geglu")):
        yield f"--swiglu is given together with {listed(others)}"


@flag_rule(
    "ARG105",
    "Remove --group-query-attention.",
    "--multi-latent-attention --group-query-attention",
    covers=("ATT507",),
)
def grouped_and_latent_attention(a: Arguments) -> Messages:
    """Latent attention compresses keys and values in its own way, and has no query groups."""
    if a.latent_attention and a.group_query_attention:
        yield "--group-query-attention is given for a model with multi-latent attention"


@flag_rule("ARG106", "Add --multi-latent-attention, or remove the flag.", "--rope-type yarn")
def flag_needs_latent_attention(a: Arguments) -> Messages:
    """Ordinary attention has neither latent projections to fuse nor this way to ask for YaRN."""
    if not a.latent_attention and a.rope_type == "yarn":
        yield "--rope-type yarn is for latent attention; others use --position-embedding-type yarn"
    if not a.latent_attention and a.mla_down_proj_fusion:
        yield "--mla-down-proj-fusion is given without multi-latent attention"


@flag_rule(
    "ARG107",
    "Add the flag that turns it on, or remove this one.",
    "--num-query-groups 4",
    severity="warning",
)
def flag_is_silently_ignored(a: Arguments) -> Messages:
    """Some flags are read only beside another. Without it, a different model trains."""
    if not (a.group_query_attention or a.latent_attention) and (
        a.num_query_groups not in (1, a.num_attention_heads)
    ):
        yield f"--num-query-groups {a.num_query_groups} is ignored without --group-query-attention"
    sizes = ("q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim")
    if not a.latent_attention and (flags := a.flags_set(*sizes)):
        yield f"without --multi-latent-attention, nothing reads {listed(flags)}"
    if (hybrid := a.hybrid) and a.num_layers not in (None, hybrid.decoder_layers):
        yield f"--num-layers {a.num_layers} gives way to the {hybrid.decoder_layers} of {_HYBRID}"
    if hybrid and a.mtp_num_layers not in (None, a.mtp_layers):
        yield f"--mtp-num-layers {a.mtp_num_layers} gives way to the {a.mtp_layers} of {_HYBRID}"


@flag_rule(
    "ARG108", "Set --position-embedding-type to rope or none.", "--mtp-num-layers 1", since="0.17"
)
def mtp_needs_rotary_positions(a: Arguments) -> Messages:
    """Multi-token prediction shifts the sequence, which only rotary positions, or none, allow."""
    # Megatron checks this before it applies --use-rotary-position-embeddings.
    if a.mtp_layers and a.position_embedding_type not in ("rope", "none"):
        yield f"multi-token prediction is on, with {a.position_embedding_type} position embeddings"


@flag_rule(
    "ARG118", "Set --position-embedding-type to rope or none.", "--mtp-num-layers 1", until="0.16"
)
def mtp_needs_rotary_positions_by_either_flag(a: Arguments) -> Messages:
    """Multi-token prediction needs rotary positions or none. Here the older flag,
    --use-rotary-position-embeddings, counts too."""
    if a.mtp_layers and a.position_embedding not in ("rope", "none"):
        yield f"multi-token prediction is on, with {a.position_embedding} position embeddings"


@flag_rule(
    "ARG109", "Change --position-embedding-type, or add what it needs.", "--no-position-embedding"
)
def position_embedding_lacks_its_partner(a: Arguments) -> Messages:
    """Some kinds of position embedding need another flag beside them."""
    if a.position_embedding != "rope" and not a.add_position_embedding:
        yield "--no-position-embedding goes only with rope; use --position-embedding-type none"
    if a.position_embedding == "relative" and a.transformer_impl != "transformer_engine":
        yield f"relative position embeddings need Transformer Engine, not {a.transformer_impl}"
    if a.position_embedding == "mrope" and a.mrope_section is None:
        yield "mrope position embeddings are given no --mrope-section"


@flag_rule("ARG110", "Add --spec local, or pick another backend.", "--attention-backend local")
def local_attention_needs_local_spec(a: Arguments) -> Messages:
    """Only the local layer spec contains Megatron's own attention."""
    if a.attention_backend == "local" and (a.spec or [])[:1] != ["local"]:
        yield "--attention-backend local is given without --spec local"


@flag_rule("ARG111", "Write a pattern such as M*M-|M*ME/*E.", f"{_HYBRID} MX*", since="0.17")
def bad_hybrid_pattern(a: Arguments) -> Messages:
    """A hybrid pattern is one symbol a layer, `|` between stages and `/` before each MTP depth."""
    if a.hybrid_override_pattern is not None and a.hybrid_layer_pattern is not None:
        yield f"--hybrid-override-pattern is given beside {_HYBRID}, which replaced it"
    if (text := a.hybrid_text) is not None and (fault := parse_hybrid(text).fault(a.table.minor)):
        yield f"the hybrid layer pattern is invalid: {fault}"


@flag_rule(
    "ARG112",
    "Remove the flag: the pattern's C, H and W symbols decide it.",
    f"{_HYBRID} CEHE --q-lora-rank 64 --csa-compress-ratios [4,4]",
    since="0.20",
)
def flags_contradict_hybrid_pattern(a: Arguments) -> Messages:
    """C, H and W stand for DeepSeek-V4's attention with compression ratios of 4, 128 and 0."""
    if (hybrid := a.hybrid) and hybrid.compressed_attention:
        if a.experimental_attention_variant not in (None, "dsv4_hybrid"):
            yield f"the pattern means dsv4_hybrid attention, not {a.experimental_attention_variant}"
        fitting = (None, hybrid.compression_ratios(), hybrid.compression_ratios(padded=False))
        if a.csa_compress_ratios not in fitting:
            yield "--csa-compress-ratios differs from the ratios of the pattern's symbols"


@flag_rule("ARG113", "Add the missing flag, or remove this one.", "--moe-latent-size 256")
def flag_lacks_its_feature(a: Arguments) -> Messages:
    """These flags tune a feature, and Megatron refuses them where the feature is off."""
    if a.num_experts is None and a.moe_latent_size is not None:
        yield "--moe-latent-size is given without --num-experts"
    if a.moe_latent_size is None and a.moe_use_norm_before_up_proj:
        yield "--moe-use-norm-before-up-proj is given without --moe-latent-size"
    if a.wide_residual_num_streams is None and (flags := a.flags_set(*wide_residual_controls(a))):
        yield f"{listed(flags)} is given without --wide-residual"
    if not a.fp16 and a.fp16_lm_cross_entropy:
        yield "--fp16-lm-cross-entropy is given without --fp16"
    if not (a.fp16 or a.bf16) and a.fp32_residual_connection:
        yield "--fp32-residual-connection is given without --bf16 or --fp16"


@flag_rule(
    "ARG114",
    "Keep --qk-clip-alpha between 0 and 1, and --qk-clip-threshold above 0.",
    "--qk-clip --qk-clip-alpha 1",
)
def qk_clip_out_of_range(a: Arguments) -> Messages:
    """Clipping shares its correction between queries and keys, so each must get some of it."""
    if a.qk_clip and not (0 < a.qk_clip_alpha < 1 and a.qk_clip_threshold > 0):
        yield f"QK clipping has alpha {a.qk_clip_alpha} and threshold {a.qk_clip_threshold}"


@flag_rule(
    "ARG115",
    "Keep one of the two.",
    "--freeze-base-model-for-mtp --freeze-all-layers",
    covers=("MTP501",),
    since="0.20",
)
def two_ways_to_freeze(a: Arguments) -> Messages:
    """With every layer frozen, no MTP layer is left to train."""
    if a.freeze_base_model_for_mtp and a.freeze_all_layers:
        yield "--freeze-base-model-for-mtp is given together with --freeze-all-layers"


@flag_rule("ARG116", "Remove the flag.", "--init-method-xavier-uniform")
def xavier_flag_is_broken(a: Arguments) -> Messages:
    """This flag hands the config a keyword that it does not have."""
    if a.init_method_xavier_uniform:
        yield "Megatron crashes on --init-method-xavier-uniform"


@flag_rule("ARG119", "Remove --use-legacy-models.", "--use-legacy-models", until="0.17")
def legacy_models_lack_feature(a: Arguments) -> Messages:
    """The models from before Megatron Core know neither its newer features nor its checkpoints."""
    if not a.use_legacy_models:
        return
    flags = a.flags_set(
        "overlap_param_gather",
        "decoupled_lr",
        "decoupled_min_lr",
        "rotary_interleaved",
        "context_parallel_size",
        "moe_latent_size",
    )
    if a.mtp_layers:
        flags.append("multi-token prediction")
    if flags:
        yield f"--use-legacy-models does not work with {listed(flags)}"
    if a.ckpt_format != "torch":
        yield "--use-legacy-models needs --ckpt-format torch"


@flag_rule(
    "ARG120",
    "Remove --moe-use-legacy-grouped-gemm.",
    "--num-experts 8 --disable-bias-linear --moe-latent-size 256 --moe-use-legacy-grouped-gemm",
    until="0.16",
)
def latent_experts_need_current_gemm(a: Arguments) -> Messages:
    """The older grouped experts always work at the hidden size."""
    if a.moe_latent_size is not None and a.moe_use_legacy_grouped_gemm:
        yield "--moe-latent-size does not work with --moe-use-legacy-grouped-gemm"
