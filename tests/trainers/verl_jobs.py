"""verl's keys in short, and a GRPO job for the tests of whole jobs."""

from moeconf import Environment
from moeconf.checking import check
from tests.readers.helpers import write

ACTOR, REF, MODEL, ROLLOUT = (
    f"actor_rollout_ref.{name}" for name in ("actor", "ref", "model", "rollout")
)
ENGINE = f"{ACTOR}.megatron"
FIELDS = f"{ENGINE}.override_transformer_config"
GRPO = (
    "python3 -m verl.trainer.main_ppo model_engine=megatron algorithm.adv_estimator=grpo",
    f"{MODEL}.path=Qwen3-30B-A3B trainer.nnodes=2 {ROLLOUT}.name=vllm",
    f"data.max_prompt_length=2048 data.max_response_length=6144 {ACTOR}.use_dynamic_bsz=True",
    f"{ENGINE}.expert_model_parallel_size=8 {ENGINE}.expert_tensor_parallel_size=1",
    f"{FIELDS}.recompute_granularity=full {FIELDS}.recompute_method=uniform",
    f"{FIELDS}.recompute_num_layers=1 {ACTOR}.ppo_max_token_len_per_gpu=8192",
)
SFT = (
    "torchrun --nnodes 2 --nproc_per_node 8 -m verl.trainer.sft_trainer",
    "engine=megatron optim=megatron model.path=Qwen3-30B-A3B data.max_length=8192",
    "engine.expert_model_parallel_size=8",
)
OFFLOADED = f"{ENGINE}.param_offload=True {ENGINE}.optimizer_offload=True"


def check_job(folder, *words, command=GRPO, overrides=None, model=None, **env):
    path = write(folder, " \\\n  ".join([*command, *words]) + "\n", "run.sh")
    return check(path, env=Environment(**env), overrides=overrides, model=model)
