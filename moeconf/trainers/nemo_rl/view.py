"""What NeMo-RL's rules and phases read."""

import contextlib
from typing import Any, Literal, get_args

from moeconf.config.declare import PositiveInt
from moeconf.config.subject import Unknown
from moeconf.model.phases import Role
from moeconf.trainers.common.view import View, setting

Algorithm = Literal["grpo", "ppo", "distillation", "dpo", "rm", "sft"]
ALGORITHMS: tuple[Algorithm, ...] = get_args(Algorithm)
"""Each has a top-level section of its name."""
WITH_GENERATION: tuple[Algorithm, ...] = ("grpo", "ppo", "distillation")
ROLES: dict[str, Role] = {"policy": "actor", "value": "critic", "teacher": "teacher"}
"""The sections that describe a model."""

GENERATION = "policy.generation"
VLLM = f"{GENERATION}.vllm_cfg"
SGLANG = f"{GENERATION}.sglang_cfg"
_CFG = "{role}.megatron_cfg"


class NemoView(View):
    """One job's keys. NeMo-RL has no defaults: an absent switch is off, or else it stops."""

    scope = "nemo_rl"

    role: str
    """The job's section: `policy`, `value` or `teacher`."""
    algorithm: Algorithm
    batching: Literal["dynamic_batching", "sequence_packing", ""]
    """The section whose token budgets make the micro-batches, if one is enabled."""
    accepts_variance: bool
    """The launch sets the variable that allows two batch sizes."""

    dtensor: bool | None = setting("{role}.dtensor_cfg.enabled", default=False)
    draft: bool | None = setting("{role}.draft.enabled", default=False)
    router_replay: bool | None = setting("{role}.router_replay.enabled", default=False)
    reward_model: bool | None = setting("{role}.reward_model_cfg.enabled", default=False)

    total_length: PositiveInt = setting("{role}.max_total_sequence_length")
    input_length: int | None = setting("data.max_input_seq_length", default=None)
    new_tokens: int | None = setting(f"{GENERATION}.max_new_tokens", default=None)
    turns: int | None = setting("{algorithm}.max_rollout_turns", default=None)
    uses_gym: bool | None = setting("env.should_use_nemo_gym", default=False)

    prompts: PositiveInt = setting("{algorithm}.num_prompts_per_step")
    responses: PositiveInt = setting("{algorithm}.num_generations_per_prompt")
    is_async: bool | None = setting("{algorithm}.async_{algorithm}.enabled", default=False)
    dynamic_sampling: bool | None = setting("{algorithm}.use_dynamic_sampling", default=False)
    reward_scaling: bool | None = setting("{algorithm}.reward_scaling.enabled", default=False)
    reward_shaping: bool | None = setting("{algorithm}.reward_shaping.enabled", default=False)
    skips_reference: bool | None = setting(
        "{algorithm}.skip_reference_policy_logprobs_calculation", default=None
    )
    error_threshold: float | None = setting("{algorithm}.seq_logprob_error_threshold", default=None)
    val_micro_batch_size: int | None = setting("{algorithm}.val_micro_batch_size", default=None)

    kl_penalty: float = setting("loss_fn.reference_policy_kl_penalty")
    force_on_policy_ratio: bool | None = setting("loss_fn.force_on_policy_ratio", default=False)
    corrects_sampling: bool = setting("loss_fn.use_importance_sampling_correction")
    zero_outside_topk: bool | None = setting("loss_fn.zero_outside_topk", default=False)
    kl_type: str | None = setting("loss_fn.kl_type", default="mixed")

    backend: str = setting(f"{GENERATION}.backend")
    colocated: bool = setting(f"{GENERATION}.colocated.enabled")
    top_k: int | None = setting(f"{GENERATION}.top_k", default=None)
    top_p: float | None = setting(f"{GENERATION}.top_p", default=None)
    temperature: float | None = setting(f"{GENERATION}.temperature", default=None)
    vllm_kwargs: Any = setting(f"{GENERATION}.vllm_kwargs", default=None)
    async_engine: bool = setting(f"{VLLM}.async_engine")
    vllm_tp: PositiveInt = setting(f"{VLLM}.tensor_parallel_size")
    vllm_pp: PositiveInt = setting(f"{VLLM}.pipeline_parallel_size", default=1)
    vllm_ep: PositiveInt = setting(f"{VLLM}.expert_parallel_size", default=1)
    vllm_precision: str | None = setting(f"{VLLM}.precision", default=None)
    kv_cache_dtype: str | None = setting(f"{VLLM}.kv_cache_dtype", default=None)

    dynamic_batching: bool | None = setting("{role}.dynamic_batching.enabled", default=False)
    sequence_packing: bool = setting("{role}.sequence_packing.enabled")
    padding: PositiveInt = setting("{role}.make_sequence_length_divisible_by")
    train_micro_batch_size: PositiveInt = setting("{role}.train_micro_batch_size")
    train_mb_tokens: PositiveInt = setting("{role}.{batching}.train_mb_tokens")
    logprob_mb_tokens: PositiveInt = setting("{role}.{batching}.logprob_mb_tokens")
    context_parallel_size: PositiveInt = setting(f"{_CFG}.context_parallel_size")

    logprob_batch_size: int | None = setting("{role}.logprob_batch_size", default=None)
    logprob_chunk_size: int | None = setting("{role}.logprob_chunk_size", default=None)
    defer_fp32_logits: bool | None = setting(f"{_CFG}.defer_fp32_logits")
    use_fused_linear_logprobs: bool | None = setting(
        f"{_CFG}.use_fused_linear_logprobs", default=False
    )
    fused_chunk_size: PositiveInt = setting(f"{_CFG}.fused_linear_logprobs_chunk_size")
    fuse_loss: bool | None = setting("{role}.sequence_packing.fuse_loss", default=False)

    offloads_for_logprob: bool | None = setting("{role}.offload_optimizer_for_logprob", False)
    offloads_for_refit: bool | None = setting("{role}.offload_optimizer_for_refit", default=True)
    refit_buffer_size_gb: float | None = setting("{role}.refit_buffer_size_gb", default=None)

    optimizer_bf16: bool = setting(f"{_CFG}.optimizer.bf16")
    optimizer_fp16: bool = setting(f"{_CFG}.optimizer.fp16")
    overlap_cpu_optimizer_d2h_h2d: bool | None = setting(
        f"{_CFG}.optimizer.overlap_cpu_optimizer_d2h_h2d", default=False
    )

    @property
    def generates(self) -> bool:
        return self.algorithm in WITH_GENERATION

    @property
    def filters_tokens(self) -> bool:
        """Sampling keeps only the likeliest tokens, and training has to do the same."""
        return self.generates and ((self.top_k or 0) > 0 or self.top_p not in (None, 1))

    @property
    def runs_reference(self) -> bool:
        if self.algorithm == "grpo":
            return self.kl_penalty > 0
        return self.algorithm == "dpo" or (
            self.algorithm == "ppo" and self.skips_reference is False
        )

    @property
    def rescores(self) -> bool:
        """The policy computes the log-probabilities of its samples before it trains on them."""
        if self.algorithm == "grpo":
            return not self.force_on_policy_ratio or self.error_threshold is not None
        return self.algorithm == "ppo"

    def longest_sample(self) -> tuple[str, int]:
        """The attribute that limits a sample, and its tokens."""
        with contextlib.suppress(Unknown):
            prompt = self.input_length
            if prompt and not self.generates and prompt != self.total_length:
                return "input_length", prompt
            response = self.new_tokens if self.turns == 1 and not self.uses_gym else None
            if prompt and response and prompt + response < self.total_length:
                return "new_tokens", prompt + response
        return "total_length", self.total_length
