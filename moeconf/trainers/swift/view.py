"""The options of ms-swift that are no fields of Megatron's, but bear on a check."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from moeconf.diagnostics import Location
from moeconf.model.rollout import Precision
from moeconf.trainers.common.view import View


class SwiftView(View):
    """The reader takes each option that is named here, with the type and default of its table."""

    scope = "swift"

    on_ray: bool
    """No option: the job is a YAML file for ms-swift's pipeline on Ray."""

    model: str | None
    mcore_model: str | None
    mcore_adapter: str | None
    finetune: bool
    no_load_optim: bool
    no_load_rng: bool
    adapters: list[str]
    teacher_model: str | None
    torch_dtype: str | None

    max_length: int | None
    packing: bool
    packing_length: int | None
    padding_free: bool
    group_by_length: bool

    tuner_type: str
    target_modules: list[str]
    target_regex: str | None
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
    beta: float | None
    max_completion_length: int
    multi_turn_scheduler: str | None
    log_entropy: bool
    top_entropy_quantile: float
    async_generate: bool
    sync_ref_model: bool
    num_iterations: int
    lmbda: float
    gkd_logits_topk: int | None
    teacher_model_server: str | None

    use_vllm: bool
    vllm_mode: str | None
    vllm_tensor_parallel_size: int
    vllm_gpu_memory_utilization: float
    vllm_max_model_len: int | None
    vllm_engine_kwargs: str | None
    sleep_level: int
    offload_model: bool
    offload_optimizer: bool
    offload_bridge: bool
    offload_teacher_model: bool

    freeze_vit: bool
    language_model_only: bool
    save_safetensors: bool
    no_save_optim: bool

    mtp_shared_weights: bool
    accumulate_allreduce_grads_in_fp32: bool
    bridge_backend: str
    megatron_extra_kwargs: str | None
    ignore_args_error: bool

    @property
    def generates(self) -> bool:
        """Whether vLLM makes samples. GKD may take all of them from its dataset."""
        if self.rlhf_type not in ("grpo", "gkd") or not self.use_vllm:
            return False
        return self.rlhf_type == "grpo" or self.lmbda != 0


class RayGroups(NamedTuple):
    """Where the pipeline on Ray puts the roles beside `train`."""

    rollout_gpus: int | None
    is_colocated: bool
    has_teacher_apart: bool


class SwiftJob(NamedTuple):
    """All that its engine and its phases follow from."""

    swift: SwiftView
    fields: Mapping[str, Any]
    """Megatron's, as far as the job gives them."""
    locations: Mapping[str, Location | None]
    ray: RayGroups | None
    precision: Precision
    """That of the checkpoint."""
    seq_length: Any
    """What the caller gives as the longest sample, if anything."""
    find_model: Callable[[str], Mapping[str, Any] | None]
    """The fields of another model, such as the teacher."""
    has_unsplit_linear_attention: bool
