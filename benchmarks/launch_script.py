"""Time `moeconf validate` on launch scripts beside a flat file, as whole processes.

One script has 300 lines. The other is a verl job with a device, so that all its phases are sized:
once where they fit, and once where they do not and a fix is looked for.

python benchmarks/launch_script.py [--runs N]
"""

import argparse
import tempfile
from pathlib import Path

from startup import CONFIG, VALIDATE, Command, compare, print_ratio

LINES = 300
SETTINGS = """
    num-layers=48 hidden-size=2048 num-attention-heads=32 kv-channels=128 seq-length=4096
    max-position-embeddings=4096 micro-batch-size=1 global-batch-size=256 num-experts=128
    moe-router-topk=8 moe-ffn-hidden-size=768 moe-aux-loss-coeff=0.001 normalization=RMSNorm
    expert-model-parallel-size=8 pipeline-model-parallel-size=2 moe-token-dispatcher-type=alltoall
    moe-router-dtype=fp32 lr=1e-4 min-lr=1e-5 weight-decay=0.1 train-iters=1000 log-interval=1
"""
STEP = """\
# The data of source {n}.
NAME_{n}=${{NAME_{n}:-part-{n}}}
if [ -n "$NAME_{n}" ]; then
    DATA+=($(({n} % 4 + 1)) "${{ROOT}}/data/${{NAME_{n}}}")
fi
"""
VERL = """\
#!/bin/bash
A=actor_rollout_ref
M=$A.actor.megatron
python3 -m verl.trainer.main_ppo model_engine=megatron algorithm.adv_estimator=grpo \\
    $A.model.path=Qwen/Qwen3-30B-A3B trainer.nnodes=4 trainer.n_gpus_per_node=8 \\
    data.train_batch_size=512 data.max_prompt_length=2048 data.max_response_length=$1 \\
    $A.actor.ppo_mini_batch_size=32 $A.actor.use_kl_loss=True $A.actor.use_dynamic_bsz=True \\
    $A.actor.ppo_max_token_len_per_gpu=$(($1 + 2048)) \\
    $A.rollout.n=8 $A.rollout.name=vllm $A.rollout.tensor_model_parallel_size=4 \\
    $M.tensor_model_parallel_size=2 $M.pipeline_model_parallel_size=2 \\
    $M.expert_model_parallel_size=8 $M.expert_tensor_parallel_size=1 \\
    $M.param_offload=True $M.grad_offload=True $M.optimizer_offload=True \\
    $M.override_transformer_config.recompute_granularity=full \\
    $M.override_transformer_config.recompute_method=uniform \\
    $M.override_transformer_config.recompute_num_layers=1
"""
CLEAN = ["--strict", "--version-of", "transformer-engine=2.12"]  # later ones draw BUG101
TARGET = ["--device", "h100", "--host-memory", "2048", "--require-complete"]


def launch_script() -> str:
    start = ["#!/bin/bash", 'ROOT="$(cd "$(dirname "$0")" && pwd)"', "DATA=()"]
    flags = ["ARGS=(", "    --swiglu --disable-bias-linear --bf16 --moe-grouped-gemm"]
    for setting in SETTINGS.split():
        flag, value = setting.split("=")
        name = flag.upper().replace("-", "_")
        start.append(f"{name}=${{{name}:-{value}}}")
        flags.append(f'    --{flag} "${name}"')
    launch = "torchrun --nnodes 8 --nproc_per_node 8 pretrain_gpt.py \\"
    end = [*flags, ")", launch, '    "${ARGS[@]}" --data-path "${DATA[@]}" 2>&1 | tee log']
    steps = -(-(LINES - len(start) - len(end)) // STEP.count("\n"))
    return "\n".join([*start, *(STEP.format(n=n).rstrip() for n in range(steps)), *end, ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=21)
    runs = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as folder:
        path, text = Path(folder, "train.sh"), launch_script()
        path.write_text(text)
        (verl := Path(folder, "grpo.sh")).write_text(VERL)
        commands = {
            "flat file": Command([*VALIDATE, CONFIG]),
            f"script of {len(text.splitlines())} lines": Command([*VALIDATE, str(path)]),
            "verl, fits": Command([*VALIDATE, str(verl), *TARGET, *CLEAN, "--", "8192"]),
            "verl, too large": Command([*VALIDATE, str(verl), *TARGET, "--", "65536"]),
        }
        flat, *scripts = compare(commands, runs)
    for name, costs in zip(list(commands)[1:], scripts, strict=True):
        print_ratio(f"{name} / flat file", costs, flat)


if __name__ == "__main__":
    main()
