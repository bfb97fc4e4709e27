"""Train a model, from random weights, with transformers' Trainer, with and without moeconf.

python -m benchmarks.trainer [--model NAME] [--layers N] [--vocabulary N] [--batch N]
    [--accumulate N] [--lora RANK] [--checkpointing] [--frozen FORMAT] [--memory GIB] [--tiny]

The whole of Qwen3-30B-A3B has `--layers 48`, and gpt-oss-120b has 36. With `--lora`, only PEFT's
adapters on the experts train. With `--frozen`, the experts are packed, and only moeconf runs.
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
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from benchmarks.models import EXPERTS, MODELS, TINY, make_config, with_random_bits
from moeconf_kernels.hf import register_transformers
from moeconf_kernels.packed import FORMATS

WORDS = 4096
WARM_UP_STEPS = 3
CUDA = torch.cuda.is_available()
DEVICE = "cuda" if CUDA else "cpu"
GIB = 2**30


@dataclass(eq=False)
class Record(transformers.TrainerCallback):
    """Each step runs from the end of the one before, so loading data and logging count too."""

    limit_gib: float | None = None
    ends: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    """Of the tensors."""
    device_bytes: int = 0
    """With the allocator's unused blocks, and the CUDA context."""
    busy_experts: float = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if CUDA and self.limit_gib:  # the context grows as kernels are loaded
            allowed = self.limit_gib * GIB - context_bytes()
            torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if CUDA:
            torch.cuda.synchronize()
            self.peak_bytes = torch.cuda.max_memory_allocated()
            self.device_bytes = torch.cuda.max_memory_reserved() + context_bytes()
        self.ends.append(time.perf_counter())

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            self.losses.append(logs["loss"])

    @property
    def step_seconds(self) -> float:
        steps = range(WARM_UP_STEPS, len(self.ends))
        return statistics.median(self.ends[step] - self.ends[step - 1] for step in steps)


def context_bytes() -> int:
    """All that is in use on the GPU outside torch's allocator, other processes included."""
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


@torch.no_grad()
def share_of_busy_experts(model: Any, tokens: torch.Tensor) -> float:
    """Random routers favour some experts, and an expert without tokens is never read."""
    shares = []

    def count(experts: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        shares.append(len(inputs[1].unique()) / experts.num_experts)

    for module in model.modules():
        if hasattr(module, "is_concatenated"):
            module.register_forward_pre_hook(count)
    model(tokens.to(DEVICE), logits_to_keep=1)
    return statistics.mean(shares)


def sequences(count: int, length: int, vocabulary: int) -> list[dict[str, torch.Tensor]]:
    """Text that can be learnt: each word has one fixed successor."""
    generator = torch.Generator().manual_seed(0)
    words = torch.randperm(vocabulary, generator=generator)[:WORDS]
    starts = torch.randint(len(words), (count, 1), generator=generator)
    rows = words[(starts + torch.arange(length)) % len(words)]
    return [{"input_ids": row, "labels": row} for row in rows]


def train(implementation: str, args: argparse.Namespace) -> Record:
    sizes = TINY if args.tiny else {"vocab_size": args.vocabulary}
    config = make_config(args.model, **sizes, num_hidden_layers=args.layers)
    transformers.set_seed(0)
    with torch.device(DEVICE):
        if args.frozen:
            model = with_random_bits(config, args.frozen, DEVICE)
        else:
            model = AutoModelForCausalLM.from_config(
                config, dtype=torch.bfloat16, experts_implementation=implementation
            )
        if args.lora:
            lora = peft.LoraConfig(
                r=args.lora, lora_alpha=args.lora, target_modules=[], target_parameters=EXPERTS
            )
            model = peft.get_peft_model(model, lora)
    data = sequences(args.steps * args.accumulate * args.batch, args.sequence, config.vocab_size)
    record = Record(args.memory)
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
    batch = torch.stack([each["input_ids"] for each in data[: args.batch]])
    record.busy_experts = share_of_busy_experts(model, batch)
    return record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="qwen3-30b-a3b")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--vocabulary", type=int, help="in place of the model's")
    parser.add_argument("--sequence", type=int, default=2048, help="tokens in a sequence")
    parser.add_argument("--batch", type=int, default=8, help="sequences in a micro-batch")
    parser.add_argument("--accumulate", type=int, default=1, help="micro-batches in a step")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument(
        "--lora", type=int, metavar="RANK", help="freeze all, and adapt the experts"
    )
    parser.add_argument("--checkpointing", action="store_true", help="recompute each layer")
    parser.add_argument("--frozen", choices=FORMATS, help="pack the experts; needs --lora")
    parser.add_argument("--memory", type=float, metavar="GIB", help="fail on needing more")
    parser.add_argument("--tiny", action="store_true", help="shrink the model, for a dry run")
    args = parser.parse_args()
    args.vocabulary = args.vocabulary or MODELS[args.model]["vocab_size"]
    if args.frozen and not args.lora:
        parser.error("--frozen needs --lora")
    if args.steps <= WARM_UP_STEPS:
        parser.error(f"--steps must exceed the {WARM_UP_STEPS} that are not timed")
    if torch.cuda.device_count() > 1:
        parser.error("Trainer would spread over all GPUs; choose one with CUDA_VISIBLE_DEVICES")

    register_transformers()
    records = {}
    for implementation in ["moeconf"] if args.frozen else ["grouped_mm", "moeconf"]:
        records[implementation] = train(implementation, args)
        gc.collect()
        if CUDA:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    tokens = args.accumulate * args.batch * args.sequence
    print(
        f"{torch.cuda.get_device_name() if CUDA else 'CPU'}, torch {torch.__version__}, "
        f"transformers {transformers.__version__}, {args.model}, {args.layers} layers, "
        f"{TINY['vocab_size'] if args.tiny else args.vocabulary} words, "
        f"{args.accumulate} x {args.batch} x {args.sequence} = {tokens} tokens a step\n"
    )
    print("| experts | ms a step | tokens/s | ratio | peak GiB | on the device | busy experts |")
    print("|---" * 7 + "|")
    first = next(iter(records.values()))
    for name, record in records.items():
        seconds, peaks = record.step_seconds, (record.peak_bytes, record.device_bytes)
        cells = [name, f"{1000 * seconds:.1f}", f"{tokens / seconds:,.0f}"]
        cells.append(f"{first.step_seconds / seconds:.2f}")
        cells += [f"{peak / GIB:.1f}" if CUDA else "not measured" for peak in peaks]
        print(f"| {' | '.join(cells)} | {record.busy_experts:.0%} |")
    print(f"\n| loss at step | {' | '.join(str(step + 1) for step in range(args.steps))} |")
    print("|---" * (args.steps + 1) + "|")
    for name, record in records.items():
        print(f"| {name} | {' | '.join(f'{loss:.3f}' for loss in record.losses)} |")


if __name__ == "__main__":
    main()
