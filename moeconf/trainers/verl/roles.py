"""verl's Megatron jobs, and where each has its settings."""

from typing import NamedTuple

from moeconf.rules.edits import CP, EP, PP, TP, VPP

GRID = (TP, PP, VPP, CP, EP, "expert_tensor_parallel_size")
"""The parallel sizes. The engine's section has them under Megatron's names."""
MODEL_OVERRIDES = "override_transformer_config"
DDP_OVERRIDES = "override_ddp_config"
OPTIMIZER_OVERRIDES = "override_optimizer_config"

PROMPT_LENGTH = "data.max_prompt_length"
RESPONSE_LENGTH = "data.max_response_length"
SFT_LENGTH = "data.max_length"
SAMPLES = "actor_rollout_ref.rollout.n"


class Role(NamedTuple):
    """A job, and the keys of its sections and settings. A key that it lacks is empty."""

    name: str
    engine: str
    model: str = ""
    optim: str = ""
    dynamic: str = ""
    """Whether micro-batches are filled up to a number of tokens."""
    micro_batch: str = ""
    tokens: str = ""
    batch: str = ""
    """The prompts, or for SFT the samples, of one optimizer step."""
    prompts: str = ""
    """The prompts of one rollout, which are cut into such batches."""

    def key(self, name: str) -> str:
        """A key of the engine's section, which may be the whole file."""
        return f"{self.engine}.{name}".lstrip(".")


def _trained_by_ppo(name: str, section: str, model: str) -> Role:
    return Role(
        name,
        engine=f"{section}.megatron",
        model=model,
        optim=f"{section}.optim",
        dynamic=f"{section}.use_dynamic_bsz",
        micro_batch=f"{section}.ppo_micro_batch_size_per_gpu",
        tokens=f"{section}.ppo_max_token_len_per_gpu",
        batch=f"{section}.ppo_mini_batch_size",
        prompts="data.train_batch_size",
    )


ACTOR = _trained_by_ppo("actor", "actor_rollout_ref.actor", "actor_rollout_ref.model")
CRITIC = _trained_by_ppo("critic", "critic", "critic.model")
REF = Role(
    "ref",
    engine="actor_rollout_ref.ref.megatron",
    model=ACTOR.model,
    dynamic="actor_rollout_ref.ref.log_prob_use_dynamic_bsz",
    micro_batch="actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu",
    tokens="actor_rollout_ref.ref.log_prob_max_token_len_per_gpu",
)
SFT = Role(
    "sft",
    engine="engine",
    model="model",
    optim="optim",
    dynamic="data.use_dynamic_bsz",
    micro_batch="data.micro_batch_size_per_gpu",
    tokens="data.max_token_len_per_gpu",
    batch="data.train_batch_size",
)
ENGINE_ALONE = Role("engine", engine="")
"""A file that holds only the engine's section."""
