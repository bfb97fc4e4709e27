"""The options of ms-swift that are no fields of Megatron's, but bear on a check."""

from moeconf.trainers.common.view import View


class SwiftView(View):
    """The reader takes each option that is named here, with the type and default of its table."""

    scope = "swift"

    model: str | None
    mcore_model: str | None
    mcore_adapter: str | None
    adapters: list[str]
    teacher_model: str | None
    torch_dtype: str | None

    max_length: int | None
    packing: bool
    packing_length: int | None
    padding_free: bool
    group_by_length: bool

    tuner_type: str
    freeze_llm: bool
    freeze_parameters: list[str]
    freeze_parameters_regex: str | None
    freeze_parameters_ratio: float

    task_type: str | None
    rlhf_type: str | None
    num_generations: int
    generation_batch_size: int | None
    steps_per_generation: int | None
    router_replay_mode: str

    mtp_shared_weights: bool
    accumulate_allreduce_grads_in_fp32: bool
    bridge_backend: str
    megatron_extra_kwargs: str | None
    ignore_args_error: bool
