"""verl's own settings of one job, as its rules read them."""

from typing import Any

from moeconf.config.declare import PositiveInt
from moeconf.rules.edits import VPP
from moeconf.trainers.common.versions import TrainerVersion
from moeconf.trainers.common.view import View, setting
from moeconf.trainers.verl.roles import LOG_PROBS, MODEL_OVERRIDES, ROLLOUT, SAMPLES, Role
from moeconf.trainers.verl.unread import Unread

NOT_SET = "not set"


class VerlView(View):
    scope = "verl"

    role: Role
    version: TrainerVersion | None
    """None where neither the user nor a checkout tells it."""
    is_launch: bool
    """It is a whole command. A file may still get more from one."""
    has_mtp: bool
    """The checkpoint has multi-token prediction layers."""
    actor_grid: dict[str, Any]
    """The actor's parallel sizes, as far as they are known."""
    unread: list[Unread]
    is_packed: bool
    is_on_trtllm: bool
    entropy_chunk_in_training: int | None

    use_mbridge: bool = setting("{role.engine}.use_mbridge")
    vanilla_mbridge: bool = setting("{role.engine}.vanilla_mbridge")
    mtp: bool = setting("{role.model}.mtp.enable")
    dynamic: bool = setting("{role.dynamic}")
    micro_batch: object = setting("{role.micro_batch}")
    train_batch_size: int = setting("{role.prompts}")
    ppo_mini_batch_size: PositiveInt = setting("{role.batch}")
    samples: PositiveInt = setting(SAMPLES)
    virtual_stages_of_model: object = setting(f"{{role.engine}}.{MODEL_OVERRIDES}.{VPP}", NOT_SET)
    entropy_in_chunks: object = setting("{role.engine}.entropy_from_logits_with_chunking")
    dynamic_cp: object = setting("{role.engine}.dynamic_context_parallel")
    tokens_under_dynamic_cp: object = setting("{role.engine}.max_seqlen_per_dp_cp_rank")

    scoring_is_dynamic: object = setting(f"{ROLLOUT}.log_prob_use_dynamic_bsz")
    scoring_micro_batch: object = setting(LOG_PROBS.micro_batch)
    scoring_tokens: object = setting(LOG_PROBS.tokens)
    skips_scoring: object = setting("algorithm.rollout_correction.bypass_mode")
    rollout_mode: object = setting(f"{ROLLOUT}.mode")
    rollout_tp: PositiveInt = setting(f"{ROLLOUT}.tensor_model_parallel_size")
    rollout_dp: PositiveInt = setting(f"{ROLLOUT}.data_parallel_size")
    rollout_ep: PositiveInt = setting(f"{ROLLOUT}.expert_parallel_size")
    rollout_expert_tp: object = setting(f"{ROLLOUT}.moe_tensor_parallel_size", None)
    rollout_pp: PositiveInt = setting(f"{ROLLOUT}.pipeline_model_parallel_size")
