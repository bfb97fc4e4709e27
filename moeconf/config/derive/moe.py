"""MoE settings, and the migration of their deprecated forms."""

from moeconf.config.derive.step import derives
from moeconf.config.subject import Subject, Unknown


@derives("moe_ffn_hidden_size")
def expert_width(c: Subject) -> None:
    if c.moe_ffn_hidden_size is None and c.num_moe_experts is not None:
        c.moe_ffn_hidden_size = c.ffn_hidden_size


@derives("moe_ffn_hidden_size", since="0.18")
def dense_layers_have_no_expert_width(c: Subject) -> None:
    if c.moe_ffn_hidden_size is not None and c.num_moe_experts is None and has_dense_layers(c):
        c.moe_ffn_hidden_size = None


def has_dense_layers(c: Subject) -> bool:
    """The constructor's own test for layers without experts, which ignores `num_layers`."""
    freq = c.moe_layer_freq
    return 0 in freq if isinstance(freq, list) else freq > 1


@derives("moe_router_aux_loss_fusion")
def loss_fusion_follows_router_fusion(c: Subject) -> None:
    if c.moe_router_aux_loss_fusion is None:
        c.moe_router_aux_loss_fusion = c.moe_router_fusion


@derives("moe_use_grouped_tensor")
def op_fuser_groups_tensors(c: Subject) -> None:
    if not c.moe_use_grouped_tensor and c.use_transformer_engine_op_fuser and c.moe_grouped_gemm:
        c.moe_use_grouped_tensor = True


@derives("moe_expert_capacity_factor")
def negative_capacity_is_unlimited(c: Subject) -> None:
    if c.moe_expert_capacity_factor is not None and c.moe_expert_capacity_factor < 0:
        c.moe_expert_capacity_factor = None


@derives("moe_router_load_balancing_type", "moe_aux_loss_coeff", since="0.21")
def quantile_balancing_is_no_list(c: Subject) -> None:
    if c.moe_router_load_balancing_type == ["quantile_balancing"]:
        weights = c.moe_aux_loss_coeff
        if isinstance(weights, list) and len(weights) == 1:
            c.moe_router_load_balancing_type = "quantile_balancing"
            c.moe_aux_loss_coeff = weights[0]


@derives("moe_flex_dispatcher_backend", until="0.19")
def deepep_flag_picks_the_backend(c: Subject) -> None:
    if c.moe_flex_dispatcher_backend in (None, "ncclep") and c.moe_enable_deepep:
        c.moe_flex_dispatcher_backend = "deepep"


@derives("moe_enable_deepep")
def migrate_enable_deepep(c: Subject) -> None:
    # The flag is valid only beside the settings that replace it.
    c.moe_enable_deepep = False


@derives("moe_flex_dispatcher_num_sms", "moe_deepep_num_sms", "moe_hybridep_num_sms", since="0.19")
def migrate_sm_counts(c: Subject) -> None:
    if counts := {c.moe_deepep_num_sms, c.moe_hybridep_num_sms} - {None}:
        if c.moe_flex_dispatcher_num_sms is None:
            if len(counts) > 1:
                raise Unknown("moe_deepep_num_sms")
            c.moe_flex_dispatcher_num_sms = counts.pop()
        c.moe_deepep_num_sms = c.moe_hybridep_num_sms = None


@derives("recompute_granularity", "recompute_modules", "moe_layer_recompute")
def migrate_layer_recompute(c: Subject) -> None:
    if c.moe_layer_recompute:
        if c.recompute_granularity == "full":
            raise Unknown("moe_layer_recompute")
        c.recompute_granularity, c.moe_layer_recompute = "selective", False
        if "moe" not in c.recompute_modules:
            c.recompute_modules = [*c.recompute_modules, "moe"]


@derives("moe_router_padding_for_quantization", "moe_router_padding_for_fp8")
def migrate_fp8_padding(c: Subject) -> None:
    if c.moe_router_padding_for_fp8:
        c.moe_router_padding_for_quantization, c.moe_router_padding_for_fp8 = True, False


@derives("moe_router_group_topk", "moe_router_num_groups", "moe_router_topk_limited_devices")
def migrate_limited_devices(c: Subject) -> None:
    if c.moe_router_topk_limited_devices:
        if c.moe_router_group_topk:
            raise Unknown("moe_router_topk_limited_devices")
        c.moe_router_group_topk = c.moe_router_topk_limited_devices
        c.moe_router_num_groups = c.expert_model_parallel_size
        c.moe_router_topk_limited_devices = None
