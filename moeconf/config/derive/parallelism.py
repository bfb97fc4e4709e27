"""Parallel sizes and pipeline settings."""

from moeconf.config.derive.step import derives
from moeconf.config.layout import LayoutError, PipelineLayout, parse_layout
from moeconf.config.subject import Subject, Unknown


@derives("expert_tensor_parallel_size", scope="parallel")
def experts_inherit_tensor_parallelism(c: Subject) -> None:
    if c.expert_tensor_parallel_size is None:
        c.expert_tensor_parallel_size = c.tensor_model_parallel_size


@derives("gtp_weight_remat_size", scope="parallel")
def dense_weight_sharding(c: Subject) -> None:
    if (shards := c.tensor_parallel_num_weight_shards) is not None:
        if shards % c.tensor_model_parallel_size:
            raise Unknown("tensor_parallel_num_weight_shards")
        c.gtp_weight_remat_size = shards // c.tensor_model_parallel_size


@derives("expert_gtp_weight_remat_size", scope="parallel")
def expert_weight_sharding(c: Subject) -> None:
    if (shards := c.expert_tensor_parallel_num_weight_shards) is not None:
        if shards % c.expert_tensor_parallel_size:
            raise Unknown("expert_tensor_parallel_num_weight_shards")
        c.expert_gtp_weight_remat_size = shards // c.expert_tensor_parallel_size


@derives("autocast_dtype", scope="parallel")
def autocast_follows_parameters(c: Subject) -> None:
    if c.autocast_dtype is None:
        c.autocast_dtype = c.params_dtype


@derives("microbatch_group_size_per_vp_stage", scope="parallel")
def depth_first_schedule(c: Subject) -> None:
    if c.microbatch_group_size_per_vp_stage is None:
        c.microbatch_group_size_per_vp_stage = c.pipeline_model_parallel_size


@derives("gtp_remat_nccl_ub", "gtp_expert_remat_nccl_ub", scope="parallel", since="0.21")
def registered_buffers_are_a_sorted_list(c: Subject) -> None:
    for name in ("gtp_remat_nccl_ub", "gtp_expert_remat_nccl_ub"):
        asked = getattr(c, name)
        if asked is True or asked == []:
            setattr(c, name, ["ag", "rs"])
        elif asked is not None:
            setattr(c, name, sorted(set(asked)) if asked else None)


@derives("sequence_packing_scheduler", scope="parallel", since="0.21")
def dynamic_groups_have_their_scheduler(c: Subject) -> None:
    if c.sequence_packing_scheduler is None and c.dynamic_context_parallel:
        c.sequence_packing_scheduler = "default_dynamic_cp"


@derives("variable_seq_lengths", scope="parallel")
def packing_varies_lengths(c: Subject) -> None:
    if not c.variable_seq_lengths and c.sequence_packing_scheduler is not None:
        c.variable_seq_lengths = True


@derives("pipeline_dtype", since="0.17")
def stages_exchange_the_residual(c: Subject) -> None:
    if c.pipeline_dtype not in (None, "float32") and c.fp32_residual_connection:
        c.pipeline_dtype = "float32"


@derives("virtual_pipeline_model_parallel_size")
def virtual_stages_from_layout(c: Subject) -> None:
    if c.virtual_pipeline_model_parallel_size is None and (layout := layout_of(c)):
        virtual, left_over = divmod(len(layout.stages), c.pipeline_model_parallel_size)
        if left_over:
            raise Unknown("pipeline_model_parallel_layout")
        if virtual > 1:
            c.virtual_pipeline_model_parallel_size = virtual


@derives("mtp_standalone")
def mtp_place_from_layout(c: Subject) -> None:
    if layout := layout_of(c):
        c.mtp_standalone = "m" in "".join(layout.stages[:-1])


def layout_of(c: Subject) -> PipelineLayout | None:
    """The parsed pipeline layout, if there is one. One that cannot be read is `Unknown`."""
    if c.pipeline_model_parallel_layout is None:
        return None
    try:
        return parse_layout(c.pipeline_model_parallel_layout)
    except LayoutError:
        raise Unknown("pipeline_model_parallel_layout") from None
