"""The flags that slime adds to Megatron's, as far as they bear on a check."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from moeconf.diagnostics import Location
from moeconf.model.rollout import Precision
from moeconf.trainers.common.view import View


class SlimeView(View):
    """The reader takes each flag that is named here, with the type and default of its table."""

    scope = "slime"

    checkpoint: Mapping[str, Any]
    """No flag, but the fields in the config.json of --hf-checkpoint."""
    program: str
    plugin: str
    """No flags either: the script that is started, and the module that --spec names, if any."""
    hf_checkpoint: str | None
    megatron_config_path: str | None
    custom_config_path: str | None

    actor_num_nodes: int
    actor_num_gpus_per_node: int
    colocate: bool
    offload: bool
    offload_train: bool | None
    offload_rollout: bool | None
    release_train: bool
    debug_train_only: bool
    load_debug_rollout_data: str | None

    rollout_batch_size: int | None
    n_samples_per_prompt: int
    num_steps_per_rollout: int | None
    rollout_max_context_len: int | None
    rollout_max_prompt_len: int | None
    rollout_max_response_len: int | None
    over_sampling_batch_size: int | None
    rollout_temperature: float
    rollout_top_p: float
    rollout_function_path: str
    custom_generate_function_path: str | None

    rollout_num_gpus: int | None
    rollout_num_gpus_per_engine: int
    rollout_external_engine_addrs: list[str] | None
    sglang_config: str | None
    sglang_dp_size: int
    sglang_ep_size: int
    sglang_pp_size: int
    sglang_enable_dp_attention: bool
    sglang_moe_a2a_backend: str
    sglang_mem_fraction_static: float | None
    sglang_context_length: int | None
    sglang_quantization: str | None
    sglang_kv_cache_dtype: str
    sglang_enable_weights_cpu_backup: bool

    update_weight_buffer_size: int
    update_weight_mode: str
    update_weight_transport: str
    update_weight_disk_dir: str | None
    update_weights_interval: int
    save_hf: str | None

    advantage_estimator: str
    normalize_advantages: bool
    compute_advantages_and_returns: bool
    loss_type: str
    entropy_coef: float
    kl_coef: float
    kl_loss_coef: float
    use_kl_loss: bool
    use_opd: bool
    opd_type: str | None
    opd_teacher_load: str | None
    keep_old_actor: bool
    use_rollout_logprobs: bool
    use_rollout_entropy: bool
    use_tis: bool
    get_mismatch_metrics: bool
    custom_tis_function_path: str | None
    log_probs_chunk_size: int
    log_probs_max_tokens_per_gpu: int | None
    recompute_loss_function: bool
    use_stateless_adam: bool

    use_dynamic_batch_size: bool
    max_tokens_per_gpu: int | None
    balance_by_flops: bool
    allgather_cp: bool

    enable_mtp_training: bool
    freeze_indexer: bool
    freeze_params_name_list: list[str] | None
    only_train_params_name_list: list[str] | None
    lora_rank: int | None
    """Only forks have it. With 0 there are no adapters."""
    lora_dropout: float | None

    @property
    def has_critic(self) -> bool:
        return self.advantage_estimator == "ppo"

    @property
    def has_reference(self) -> bool:
        return self.use_kl_loss or self.kl_coef != 0

    @property
    def generates(self) -> bool:
        return not (self.debug_train_only or self.load_debug_rollout_data)

    @property
    def trainer_sleeps(self) -> bool:
        """Whether the trainer leaves the GPU empty between its steps."""
        return self.has_critic or self._offloads(self.offload_train)

    @property
    def engine_sleeps(self) -> bool:
        return self._offloads(self.offload_rollout)

    def _offloads(self, switch: bool | None) -> bool:
        if self.offload or (self.colocate and self.release_train):
            return True
        return self.colocate if switch is None else switch


class SlimeJob(NamedTuple):
    """All that its engine and its phases follow from."""

    slime: SlimeView
    fields: Mapping[str, Any]
    """Megatron's, as far as the job gives them."""
    locations: Mapping[str, Location | None]
    flags: Collection[str]
    """Those that are given, Megatron's too."""
    critic: Mapping[str, Any]
    """The fields in which the critic differs from the actor."""
    precision: Precision | None
    """That of the checkpoint which the engine loads. None if its config.json was not found."""
    checkpoint_name: str | None
    seq_length: Any
    """What the caller gives as the longest sample, if anything."""
    variables: Mapping[str, str]
