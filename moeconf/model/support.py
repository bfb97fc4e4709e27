"""What the layer does about each field that concerns it.

The builder's refusals, the plan's notes and the table in the docs all come from `SUPPORT`.
"""

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from moeconf.config.catalog import catalog_of
from moeconf.config.fields import ModelParallelFields, TransformerFields
from moeconf.config.plain import show
from moeconf.config.versions import minor_of
from moeconf.environment import Environment
from moeconf.model import fp8
from moeconf.model.backend import choose_backend, device_of

Condition = Callable[[Any], object]


class Support(NamedTuple):
    """One row of the table."""

    status: Literal["implemented", "no effect", "refused"]
    fields: tuple[str, ...]
    note: str
    when: Condition | None = None
    """Whether the row matters to a config; by default, if a field is not at its default."""
    edit: dict[str, Any] | None = None
    """What lifts a refusal; by default, the fields' defaults."""


def _implemented(fields: str, note: str) -> Support:
    return Support("implemented", tuple(fields.split()), note)


def _no_effect(fields: str, note: str, when: Condition | None = None) -> Support:
    return Support("no effect", tuple(fields.split()), note, when)


def _refused(fields: str, note: str, when: Condition | None = None, **edit: Any) -> Support:
    return Support("refused", tuple(fields.split()), note, when, edit or None)


SUPPORT = (
    _implemented("num_moe_experts hidden_size moe_ffn_hidden_size", "the experts' number and size"),
    _implemented("moe_layer_freq num_layers", "which layer numbers can be built"),
    _implemented("moe_backend moe_grouped_gemm", "Triton or torch"),
    _implemented(
        "moe_router_topk moe_router_score_function moe_router_pre_softmax "
        "moe_router_topk_scaling_factor moe_router_dtype",
        "scores, choice and weights",
    ),
    _implemented("moe_router_num_groups moe_router_group_topk", "group-limited routing"),
    _implemented(
        "moe_router_load_balancing_type moe_aux_loss_coeff moe_z_loss_coeff "
        "calculate_per_token_loss",
        "every kind of balancing, and lists of the three losses",
    ),
    _implemented(
        "moe_router_enable_expert_bias moe_router_bias_update_rate "
        "moe_router_quantile_balancing_ema",
        "`finish_step` updates the bias",
    ),
    _implemented("moe_input_jitter_eps", "in evaluation too, as in Megatron"),
    _implemented(
        "moe_router_force_load_balancing moe_router_force_biased", "noise replaces the logits"
    ),
    _implemented("moe_num_hash_layers hash_moe_vocab_size", "the table is `router.tid2eid`"),
    _implemented(
        "moe_expert_capacity_factor moe_token_drop_policy moe_pad_expert_input_to_capacity",
        "padding counts as load, but is neither sent nor computed",
    ),
    _implemented(
        "activation_func gated_linear_unit glu_linear_offset activation_func_clamp_value "
        "activation_func_tanh_clamp_scale activation_func_tanh_clamp_scale_linear",
        "fused on Triton, unless the function is your own",
    ),
    _implemented("use_te_activation_func", "GELU by tanh, and no clamp or offset"),
    _implemented("add_bias_linear", "router, routed experts and latent projections"),
    _implemented("moe_apply_probs_on_input", "the routing weight scales the expert's input"),
    _implemented("moe_shared_expert_intermediate_size moe_shared_expert_gate", "on every rank"),
    _implemented(
        "moe_latent_size moe_use_norm_before_up_proj normalization layernorm_epsilon "
        "layernorm_zero_centered_gamma",
        "latent projections, and the norm before the second",
    ),
    _implemented("moe_mlp_glu_interleave_size", "the order of rows in a grouped state dict"),
    _implemented(
        "params_dtype bf16 fp16 init_method output_layer_init_method perform_initialization "
        "use_cpu_initialization init_model_with_meta_device",
        "the parameters' dtype and first values",
    ),
    _implemented(
        "expert_model_parallel_size expert_tensor_parallel_size moe_token_dispatcher_type",
        "on `torch.distributed`",
    ),
    _implemented(
        "moe_flex_dispatcher_backend moe_enable_deepep",
        "torch collectives stand in for each; dropless `hybridep` keeps padding from the experts",
    ),
    _implemented(
        "recompute_granularity recompute_modules moe_layer_recompute",
        "`moe`, `moe_act` and `shared_experts`",
    ),
    _implemented(
        "fine_grained_activation_offloading offload_modules min_offloaded_tensor_size",
        "`expert_fc1` and `moe_act`; `fused_group_mlp` means both",
    ),
    _implemented(
        "fp8 fp8_recipe first_last_layers_bf16 num_layers_at_start_in_bf16 "
        "num_layers_at_end_in_bf16",
        "`e4m3` in the `blockwise` recipe, for the routed experts; on Triton it needs Hopper",
    ),
    _no_effect("lora_rank lora_dropout lora_expert_sharing", "PEFT adds the layer's adapters"),
    _no_effect(
        "moe_router_fusion moe_router_aux_loss_fusion",
        "the router runs in torch",
        lambda c: c.moe_router_fusion or c.moe_router_aux_loss_fusion,
    ),
    _no_effect(
        "moe_permute_fusion bias_activation_fusion bias_dropout_fusion "
        "use_fused_weighted_squared_relu use_transformer_engine_op_fuser moe_use_grouped_tensor "
        "moe_single_grouped_weight moe_single_grouped_bias use_grouped_gemm_for_shared_expert "
        "moe_megakernel_backend moe_megakernel_backend_config transformer_impl "
        "moe_use_legacy_grouped_gemm rmsnorm_impl",
        "the layer's own backend does this work",
    ),
    _no_effect(
        "moe_flex_dispatcher_num_sms moe_deepep_num_sms moe_hybridep_num_sms "
        "moe_permute_fusion_into_hybridep moe_hybridep_pad_uneven_dispatch_inputs "
        "moe_hybridep_num_blocks_permute moe_hybridep_num_blocks_unpermute "
        "moe_hybridep_num_sms_preprocessing moe_hybridep_routing_map_mode moe_ncclep_zero_copy "
        "high_priority_a2a_comm_stream moe_ncclep_static_shape moe_virtual_expert_load_balance",
        "torch collectives carry the tokens",
    ),
    _no_effect(
        "moe_shared_expert_overlap overlap_moe_expert_parallel_comm delay_wgrad_compute "
        "overlap_dispatch_backward_with_experts_wgrad",
        "communication and computation run one after the other",
    ),
    _no_effect("gradient_accumulation_fusion", "autograd accumulates into `.grad`"),
    _no_effect(
        "moe_router_padding_for_quantization moe_router_padding_for_fp8 "
        "moe_pad_experts_for_cuda_graph_inference",
        "the experts need no padding",
    ),
    _no_effect(
        "tensor_model_parallel_size sequence_parallel context_parallel_size",
        "each rank brings its own tokens; pass `sequence_group` if ranks share sequences",
        lambda c: c.tensor_model_parallel_size * c.context_parallel_size > 1,
    ),
    _no_effect(
        "expert_tensor_parallel_num_weight_shards expert_gtp_weight_remat_size "
        "gtp_weight_remat_size gtp_remat_opt_in_modules gtp_remat_nccl_ub gtp_expert_remat_nccl_ub",
        "only EP and ETP split weights; FSDP2 can split them further",
        lambda c: c.expert_gtp_weight_remat_size * c.gtp_weight_remat_size > 1,
    ),
    _no_effect(
        "recompute_method recompute_num_layers",
        "full recomputation belongs to the block around the layer",
        lambda c: c.recompute_granularity == "full",
    ),
    _no_effect(
        "cpu_offloading cpu_offloading_activations activation_offload_fraction "
        "delay_offload_until_cuda_graph",
        "the model decides which of its layers offload, and when",
    ),
    _no_effect(
        "cuda_graph_impl cuda_graph_modules",
        "capture the step with `torch.cuda.graph`",
        lambda c: c.cuda_graph_impl != "none",
    ),
    _no_effect("moe_grad_scale_func grad_scale_func", "pass the scale to `set_loss_scale`"),
    _no_effect("moe_per_layer_logging", "`statistics` is always per layer"),
    _no_effect("moe_router_skip_muon", "the optimizer is the caller's"),
    _no_effect("deterministic_mode", "results always repeat"),
    _no_effect(
        "inference_grouped_gemm_backend inference_moe_token_dispatcher_type "
        "inference_moe_disable_fused_quant_kernels inference_flashinfer_mxfp8_token_capacity "
        "inference_moe_router_backend",
        "inference runs the same code as training",
    ),
    _no_effect(
        "mtp_num_layers mtp_use_repeated_layer moe_shortcut_disable_mtp",
        "MTP layers are not built",
        lambda c: False,
    ),
    _no_effect("ffn_hidden_size", "only as the default of `moe_ffn_hidden_size`", lambda c: False),
    _no_effect(
        "moe_router_topk_limited_devices moe_token_dropping moe_extended_tp",
        "Megatron reads none of them",
    ),
    *(Support("refused", *limit) for limit in fp8.LIMITS),
    _refused(
        "activation_func",
        "FP8 experts with an activation function of your own",
        lambda c: fp8.is_blockwise(c) and callable(c.activation_func),
        fp8=None,
    ),
    _refused("fp4 fp4_param fp4_recipe fp4_recipe_attrs", "FP4 experts", lambda c: c.fp4),
    _refused("use_kitchen quant_recipe", "quantization recipes"),
    _refused("activation_func_fp8_input_store", "activations stored in FP8"),
    _refused("moe_dispatch_fwd_dtype moe_combine_bwd_dtype", "tokens sent in MXFP8 or NVFP4"),
    _refused(
        "moe_shortcut_connection moe_shortcut_post_norm moe_shortcut_parallel", "shortcut MoE"
    ),
    _refused(
        "moe_paged_stash moe_paged_stash_page_size moe_paged_stash_buffer_size_factor_cuda "
        "moe_paged_stash_buffer_size_factor_cpu",
        "the paged stash",
        lambda c: c.moe_paged_stash,
    ),
    _refused(
        "moe_expert_rank_capacity_factor",
        "a token budget for each rank",
        moe_expert_rank_capacity_factor=None,
        moe_paged_stash=False,
        moe_ncclep_zero_copy=False,
    ),
    _refused("moe_enable_routing_replay", "routing replay"),
    _refused("batch_invariant_mode", "batch-invariant kernels"),
    _refused("moe_ep_invariant_combine", "a combine whose bits do not depend on EP"),
    _refused(
        "moe_training_matches_inference inference_moe_nvfp4_recipe",
        "the quantized experts of generation",
    ),
    _refused(
        "moe_router_quantile_balancing_estimation_scope moe_router_qb_num_bins",
        "quantile balancing over the global batch",
        lambda c: c.moe_router_quantile_balancing_estimation_scope == "global_batch",
    ),
    _refused(
        "moe_shared_expert_glu_interleave_size",
        "interleaved weights of grouped shared experts",
        lambda c: c.moe_shared_expert_glu_interleave_size and c.use_grouped_gemm_for_shared_expert,
        moe_shared_expert_glu_interleave_size=None,
        use_grouped_gemm_for_shared_expert=False,
    ),
    _refused(
        "is_hybrid_model",
        "hash layers in a hybrid model",
        lambda c: c.is_hybrid_model and c.moe_num_hash_layers,
        moe_num_hash_layers=0,
    ),
    _refused(
        "add_bias_linear",
        "biases together with shared experts",
        lambda c: c.add_bias_linear and c.moe_shared_expert_intermediate_size,
        add_bias_linear=False,
    ),
    _refused(
        "moe_apply_probs_on_input",
        "weights on the input with top-k above 1, or with both biases and padding to capacity",
        lambda c: (
            c.moe_apply_probs_on_input
            and (
                c.moe_router_topk > 1 or (c.add_bias_linear and c.moe_pad_expert_input_to_capacity)
            )
        ),
    ),
)


class Unsupported(NamedTuple):
    message: str
    fields: tuple[str, ...]
    edit: dict[str, Any]


def refusals(config: Any, env: Environment) -> Iterator[Unsupported]:
    """Each thing that the config asks for and the layer lacks, anywhere or on `env`'s device."""
    obstacle = fp8.why_not_on(config, device_of(env).capability)
    if obstacle and choose_backend(config, env).name == "triton":
        yield Unsupported(obstacle, ("fp8", "device"), {"fp8": None})
    defaults = _defaults(config)
    for row, fields in _rows_for(config, "refused"):
        message = (
            f"{fields[0]} is {show(getattr(config, fields[0]))}, but the layer lacks {row.note}"
        )
        edit = row.edit or {field: defaults[field] for field in fields}
        yield Unsupported(
            message, fields, {k: v for k, v in edit.items() if getattr(config, k) != v}
        )


def notes_on(config: Any) -> Iterator[str]:
    """What happens instead of the settings that have no effect here."""
    for row, fields in _rows_for(config, "no effect"):
        yield f"{', '.join(fields)}: no effect; {row.note.replace('`', '')}"


def _rows_for(config: Any, status: str) -> Iterator[tuple[Support, tuple[str, ...]]]:
    defaults = _defaults(config)
    for row in SUPPORT:
        if row.status == status:
            changed = tuple(n for n in row.fields if getattr(config, n) != defaults.get(n))
            if row.when(config) if row.when else changed:
                yield row, changed or row.fields


def _defaults(config: Any) -> dict[str, Any]:
    minor = minor_of(config.megatron_version)
    return (
        catalog_of(ModelParallelFields, minor).defaults
        | catalog_of(TransformerFields, minor).defaults
    )
