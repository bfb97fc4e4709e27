"""The flags that slime adds to Megatron's, as far as they bear on a check."""

from collections.abc import Mapping
from typing import Any

from moeconf.trainers.common.view import View


class SlimeView(View):
    """The reader takes each flag that is named here, with the type and default of its table."""

    scope = "slime"

    checkpoint: Mapping[str, Any]
    """No flag, but the fields in the config.json of --hf-checkpoint."""
    hf_checkpoint: str | None
    megatron_config_path: str | None
    custom_config_path: str | None

    actor_num_nodes: int
    actor_num_gpus_per_node: int

    rollout_batch_size: int | None
    n_samples_per_prompt: int
    num_steps_per_rollout: int | None
    rollout_max_context_len: int | None
    rollout_max_prompt_len: int | None
    rollout_max_response_len: int | None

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
