"""verl's Megatron jobs, and where each has its settings."""

from typing import Literal, NamedTuple

from moeconf.rules.edits import CP, EP, PP, TP, VPP

GRID = (TP, PP, VPP, CP, EP, "expert_tensor_parallel_size")
"""The parallel sizes. The engine's section has them under Megatron's names."""
MODEL_OVERRIDES = "override_transformer_config"
DDP_OVERRIDES = "override_ddp_config"
OPTIMIZER_OVERRIDES = "override_optimizer_config"
OVERRIDE_SECTIONS = (MODEL_OVERRIDES, DDP_OVERRIDES, OPTIMIZER_OVERRIDES)

PROMPT_LENGTH = "data.max_prompt_length"
RESPONSE_LENGTH = "data.max_response_length"
SFT_LENGTH = "data.max_length"
ROLLOUT = "actor_rollout_ref.rollout"
SAMPLES = f"{ROLLOUT}.n"
KL_SWITCHES = ("algorithm.use_kl_in_reward", "actor_rollout_ref.actor.use_kl_loss")
CRITIC_SCORING_TOKENS = "critic.ppo_infer_max_token_len_per_gpu"
CRITIC_SCORING_DEFAULT = 32768
"""Only the critic's class has this key, and the config leaves it out."""


def bucket_key(is_early: bool) -> str:
    """The size of weight sync's buckets, which 0.7.1 moved."""
    section = ROLLOUT if is_early else f"{ROLLOUT}.checkpoint_engine"
    return f"{section}.update_weights_bucket_megabytes"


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
    part: Literal["actor", "reference", "critic"] = "actor"
    """The part that it plays in the phases of the whole job."""

    @property
    def section(self) -> str:
        """The one that holds the engine's."""
        return self.engine.rpartition(".")[0]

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
CRITIC = _trained_by_ppo("critic", "critic", "critic.model")._replace(part="critic")
REF = Role(
    "ref",
    engine="actor_rollout_ref.ref.megatron",
    model=ACTOR.model,
    dynamic="actor_rollout_ref.ref.log_prob_use_dynamic_bsz",
    micro_batch="actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu",
    tokens="actor_rollout_ref.ref.log_prob_max_token_len_per_gpu",
    part="reference",
)
LOG_PROBS = ACTOR._replace(
    micro_batch=f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu",
    tokens=f"{ROLLOUT}.log_prob_max_token_len_per_gpu",
)
"""The actor while it scores samples."""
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


def sections_near(role: Role) -> list[str]:
    """Where people put Megatron's fields by mistake."""
    sections = [role.model, role.section, role.optim]
    if role is ACTOR:
        sections += ["", "trainer", "actor_rollout_ref", "megatron", "actor_rollout_ref.megatron"]
    return list(dict.fromkeys(sections))


NEAR_THE_JOBS = frozenset(name for role in (ACTOR, CRITIC, SFT) for name in sections_near(role))
