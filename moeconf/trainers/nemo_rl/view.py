"""What NeMo-RL's rules read."""

from moeconf.config.declare import PositiveInt
from moeconf.trainers.common.view import View, setting


class NemoView(View):
    """One job's keys. NeMo-RL has no defaults: an absent switch is off, or else it stops."""

    scope = "nemo_rl"

    role: str
    """The job's section: `policy`, `value` or `teacher`."""
    is_dpo: bool
    accepts_variance: bool
    """The launch sets the variable that allows two batch sizes."""

    dtensor: bool | None = setting("{role}.dtensor_cfg.enabled", default=False)
    draft: bool | None = setting("{role}.draft.enabled", default=False)
    force_on_policy_ratio: bool | None = setting("loss_fn.force_on_policy_ratio", default=False)

    dynamic_batching: bool | None = setting("{role}.dynamic_batching.enabled", default=False)
    sequence_packing: bool = setting("{role}.sequence_packing.enabled")
    padding: PositiveInt = setting("{role}.make_sequence_length_divisible_by")
    train_micro_batch_size: PositiveInt = setting("{role}.train_micro_batch_size")

    logprob_batch_size: int | None = setting("{role}.logprob_batch_size", default=None)
    logprob_chunk_size: int | None = setting("{role}.logprob_chunk_size", default=None)
    defer_fp32_logits: bool | None = setting("{role}.megatron_cfg.defer_fp32_logits")
    use_fused_linear_logprobs: bool | None = setting(
        "{role}.megatron_cfg.use_fused_linear_logprobs", default=False
    )

    optimizer_bf16: bool = setting("{role}.megatron_cfg.optimizer.bf16")
    optimizer_fp16: bool = setting("{role}.megatron_cfg.optimizer.fp16")
    overlap_cpu_optimizer_d2h_h2d: bool | None = setting(
        "{role}.megatron_cfg.optimizer.overlap_cpu_optimizer_d2h_h2d", default=False
    )
