"""Train Qwen3-30B-A3B, from random weights, with transformers' Trainer, with and without moeconf.

python -m benchmarks.trainer [--layers N] [--vocabulary N] [--batch N] [--accumulate N] [--tiny]
    [--lora RANK] [--checkpointing]

The whole model has `--layers 48`. With `--lora`, only PEFT's adapters on the experts train.
"""

import argparse
import gc
import statistics
import tempfile
import time
from dataclasses import dataclass, field
from typing import Any

import peft
import torch
import transformers
from transformers import AutoModelForCausalLM, Qwen3MoeConfig, Trainer, TrainingArguments

from moeconf_kernels.hf import register_transformers

QWEN3_30B_A3B = {
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "max_position_embeddings": 40960,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
TINY = {
    "vocab_size": 64,
    "hidden_size": 32,
    "head_dim": 8,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
}
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
WORDS = 4096
WARM_UP_STEPS = 3
CUDA = torch.cuda.is_available()


@dataclass(eq=False)
class Record(transformers.TrainerCallback):
    """Each step runs from the end of the one before, so loading data and logging count too."""

    ends: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    peak_bytes: int = 0

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if CUDA:
            torch.cuda.synchronize()
            self.peak_bytes = torch.cuda.max_memory_allocated()
        self.ends.append(time.perf_counter())

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            self.losses.append(logs["loss"])

    @property
    def step_seconds(self) -> float:
        steps = range(WARM_UP_STEPS, len(self.ends))
        return statistics.median(self.ends[step] - self.ends[step - 1] for step in steps)


def sequences(count: int, length: int, vocabulary: int) -> list[dict[str, torch.Tensor]]:
    """Text that can be learnt: each word has one fixed successor."""
    generator = torch.Generator().manual_seed(0)
    words = torch.randperm(vocabulary, generator=generator)[:WORDS]
    starts = torch.randint(len(words), (count, 1), generator=generator)
    rows = words[(starts + torch.arange(length)) % len(words)]
    return [{"input_ids": row, "labels": row} for row in rows]


def train(implementation: str, args: argparse.Namespace) -> Record:
    sizes = QWEN3_30B_A3B | {"vocab_size": args.vocabulary} | (TINY if args.tiny else {})
    config = Qwen3MoeConfig(**sizes, num_hidden_layers=args.layers, use_cache=False)
    transformers.set_seed(0)
    with torch.device("cuda" if CUDA else "cpu"):
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation=implementation
        )
        if args.lora:
            lora = peft.LoraConfig(
                r=args.lora, lora_alpha=args.lora, target_modules=[], target_parameters=EXPERTS
            )
            model = peft.get_peft_model(model, lora)
    data = sequences(args.steps * args.accumulate * args.batch, args.sequence, config.vocab_size)
    record = Record()
    with tempfile.TemporaryDirectory() as directory:
        settings = TrainingArguments(
            directory,
            per_device_train_batch_size=args.batch,
            gradient_accumulation_steps=args.accumulate,
            max_steps=args.steps,
            learning_rate=3e-4,
            optim="adamw_torch_fused",
            bf16=True,
            gradient_checkpointing=args.checkpointing,
            use_cpu=not CUDA,
            logging_steps=1,
            logging_nan_inf_filter=False,  # it would put the mean in place of a NaN
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = Trainer(model, settings, train_dataset=data, callbacks=[record])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--vocabulary", type=int, default=151936)
    parser.add_argument("--sequence", type=int, default=2048, help="tokens in a sequence")
    parser.add_argument("--batch", type=int, default=8, help="sequences in a micro-batch")
    parser.add_argument("--accumulate", type=int, default=1, help="micro-batches in a step")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument(
        "--lora", type=int, metavar="RANK", help="freeze all, and adapt the experts"
    )
    parser.add_argument("--checkpointing", action="store_true", help="recompute each layer")
    parser.add_argument("--tiny", action="store_true", help="shrink the model, for a dry run")
    args = parser.parse_args()
    if args.steps <= WARM_UP_STEPS:
        parser.error(f"--steps must exceed the {WARM_UP_STEPS} that are not timed")
    if torch.cuda.device_count() > 1:
        parser.error("Trainer would spread over all GPUs; choose one with CUDA_VISIBLE_DEVICES")

    register_transformers()
    records = {}
    for implementation in ("grouped_mm", "moeconf"):
        records[implementation] = train(implementation, args)
        gc.collect()
        if CUDA:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    tokens = args.accumulate * args.batch * args.sequence
    print(
        f"{torch.cuda.get_device_name() if CUDA else 'CPU'}, torch {torch.__version__}, "
        f"transformers {transformers.__version__}, {args.layers} layers, "
        f"{TINY['vocab_size'] if args.tiny else args.vocabulary} words, "
        f"{args.accumulate} x {args.batch} x {args.sequence} = {tokens} tokens a step\n"
    )
    print("| experts | ms a step | tokens/s | ratio | peak GiB |\n|---|---|---|---|---|")
    for name, record in records.items():
        seconds = record.step_seconds
        ratio = records["grouped_mm"].step_seconds / seconds
        peak = f"{record.peak_bytes / 2**30:.1f}" if CUDA else "not measured"
        print(f"| {name} | {1000 * seconds:.1f} | {tokens / seconds:,.0f} | {ratio:.2f} | {peak} |")
    print(f"\n| loss at step | {' | '.join(str(step + 1) for step in range(args.steps))} |")
    print("|---" * (args.steps + 1) + "|")
    for name, record in records.items():
        print(f"| {name} | {' | '.join(f'{loss:.3f}' for loss in record.losses)} |")


if __name__ == "__main__":
    main()
