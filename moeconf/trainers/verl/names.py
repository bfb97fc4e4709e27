"""Where verl keeps each job's settings, and their defaults in `verl/trainer/config`."""

from typing import Any, NamedTuple

GRID = {
    "tensor_model_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
    "virtual_pipeline_model_parallel_size": None,
    "context_parallel_size": 1,
    "expert_model_parallel_size": 1,
    "expert_tensor_parallel_size": None,
}
SHARDING = {"use_distributed_optimizer": True, "use_megatron_fsdp": False}
PRECISION_AWARE = {
    "use_precision_aware_optimizer": False,
    "main_grads_dtype": "fp32",
    "exp_avg_dtype": "fp32",
    "exp_avg_sq_dtype": "fp32",
}
MODEL_OVERRIDES = "override_transformer_config"
OVERRIDE_SECTIONS = (MODEL_OVERRIDES, "override_ddp_config", "override_optimizer_config")

_SHARED_WITH_REF = GRID | {
    "use_mbridge": True,
    "vanilla_mbridge": False,
    "dynamic_context_parallel": False,
    "max_seqlen_per_dp_cp_rank": None,
    MODEL_OVERRIDES: {
        "recompute_granularity": None,
        "recompute_modules": ["core_attn"],
        "recompute_method": None,
        "recompute_num_layers": None,
        "attention_backend": "flash",
    },
}
ENGINE = {
    **_SHARED_WITH_REF,
    **SHARDING,
    "sequence_parallel": True,
    "dtype": "bfloat16",
    "forward_only": False,
    "override_ddp_config": {},
    "router_replay": {"mode": "disabled"},
}
ENGINE_KEYS = frozenset(ENGINE).union(
    """
    _target_ strategy seed param_offload grad_offload optimizer_offload use_dist_checkpointing
    dist_checkpointing_path dist_checkpointing_prefix dist_ckpt_optim_fully_reshardable
    distrib_optim_fully_reshardable_mem_efficient entropy_from_logits_with_chunking
    entropy_from_logits_chunk_size override_mcore_model_config use_remove_padding pad_to_length
    pad_to_length_bucket pad_bshd_to_minibatch_max qat full_determinism use_fused_kernels
    use_dynamic_bsz max_token_len_per_gpu micro_batch_size_per_gpu infer_max_token_len_per_gpu
    infer_micro_batch_size_per_gpu
    """.split()  # noqa: SIM905
)
_OPTIMIZER = {"optimizer": "adam", **PRECISION_AWARE, "override_optimizer_config": {}}
_MODEL = {
    "lora": {"rank": 0},
    "lora_rank": 0,
    "mtp": {"enable": False, "mtp_loss_scaling_factor": 0.1},
}

_ACTOR, _REF = "actor_rollout_ref.actor", "actor_rollout_ref.ref"
PPO_DEFAULTS: dict[str, Any] = {
    "actor_rollout_ref": {
        "model": _MODEL,
        "rollout": {"n": 1},
        "actor": {
            "megatron": ENGINE,
            "optim": _OPTIMIZER,
            "use_kl_loss": False,
            "use_dynamic_bsz": False,
            "ppo_mini_batch_size": 256,
            "ppo_micro_batch_size_per_gpu": None,
            "ppo_max_token_len_per_gpu": 16384,
        },
        "ref": {
            "megatron": ENGINE | {key: f"${{{_ACTOR}.megatron.{key}}}" for key in _SHARED_WITH_REF},
            "log_prob_use_dynamic_bsz": f"${{{_ACTOR}.use_dynamic_bsz}}",
            "log_prob_micro_batch_size_per_gpu": None,
            "log_prob_max_token_len_per_gpu": f"${{{_ACTOR}.ppo_max_token_len_per_gpu}}",
        },
    },
    "critic": {
        "enable": None,
        "model": _MODEL,
        "megatron": ENGINE,
        "optim": _OPTIMIZER,
        "use_dynamic_bsz": f"${{{_ACTOR}.use_dynamic_bsz}}",
        "ppo_mini_batch_size": f"${{{_ACTOR}.ppo_mini_batch_size}}",
        "ppo_micro_batch_size_per_gpu": None,
        "ppo_max_token_len_per_gpu": 32768,
    },
    "algorithm": {"adv_estimator": "gae", "use_kl_in_reward": False},
    "data": {"max_prompt_length": 512, "max_response_length": 512, "train_batch_size": 1024},
    "trainer": {"nnodes": 1, "n_gpus_per_node": 8},
}
SFT_DEFAULTS: dict[str, Any] = {
    "model": _MODEL,
    "engine": ENGINE,
    "optim": _OPTIMIZER,
    "data": {
        "train_batch_size": 256,
        "micro_batch_size_per_gpu": 4,
        "max_token_len_per_gpu": 8192,
        "use_dynamic_bsz": True,
        "max_length": 1024,
    },
    "trainer": {"nnodes": 1, "n_gpus_per_node": 1},
}


class Role(NamedTuple):
    """A job, and the keys of its sections and settings. An empty one is a key that it lacks."""

    name: str
    engine: str
    model: str = ""
    optim: str = ""
    dynamic: str = ""
    micro_batch: str = ""
    tokens: str = ""
    batch: str = ""

    def key(self, name: str) -> str:
        """A key of the engine's section, which may be the whole file."""
        return f"{self.engine}.{name}".lstrip(".")


def _trained(name: str, section: str, model: str) -> Role:
    keys = "optim use_dynamic_bsz ppo_micro_batch_size_per_gpu ppo_max_token_len_per_gpu"
    below = (f"{section}.{key}" for key in f"{keys} ppo_mini_batch_size".split())
    return Role(name, f"{section}.megatron", model, *below)


ACTOR = _trained("actor", _ACTOR, "actor_rollout_ref.model")
CRITIC = _trained("critic", "critic", "critic.model")
REF = Role(
    "ref",
    f"{_REF}.megatron",
    ACTOR.model,
    dynamic=f"{_REF}.log_prob_use_dynamic_bsz",
    micro_batch=f"{_REF}.log_prob_micro_batch_size_per_gpu",
    tokens=f"{_REF}.log_prob_max_token_len_per_gpu",
)
SFT = Role(
    "sft",
    "engine",
    "model",
    "optim",
    dynamic="data.use_dynamic_bsz",
    micro_batch="data.micro_batch_size_per_gpu",
    tokens="data.max_token_len_per_gpu",
    batch="data.train_batch_size",
)
ENGINE_ALONE = Role("engine", "")
