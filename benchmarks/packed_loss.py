"""What packing the experts costs in loss, before and after LoRA.

python -m benchmarks.packed_loss [--steps N] [--tuning-steps N] [--tiny]

A small Qwen3-MoE learns the bytes of the standard library's source. It is saved, loaded with its
experts in each format, and tuned on the English of Python's language reference. Every tuning starts
from the same adapters and reads the same batches. Losses are nats a byte, on text that is held out.
"""

import argparse
import math
import tempfile
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import peft
import torch
import transformers
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

from benchmarks import measure
from benchmarks.loss_curves import standard_library_source
from benchmarks.models import EXPERTS, TINY, make_config
from moeconf_kernels import FrozenExpertsConfig, register_transformers
from moeconf_kernels.packed import FORMATS

SIZES = {
    "num_hidden_layers": 4,
    "hidden_size": 512,
    "num_attention_heads": 8,
    "head_dim": 64,
    "num_local_experts": 16,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 256,
}
SEQUENCE, BATCH, RANK = 256, 32, 8
WARM_UP_STEPS = 20
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Text(NamedTuple):
    """[sequences, bytes]"""

    training: torch.Tensor
    held_out: torch.Tensor


def split(text: bytes) -> Text:
    """About the last tenth is held out, in whole batches."""
    tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    rows = tokens.unfold(0, SEQUENCE, SEQUENCE).to(DEVICE, torch.long)
    held_out = len(rows) // 10 // BATCH * BATCH
    return Text(rows[:-held_out], rows[-held_out:])


def language_reference() -> bytes:
    """Its topics quote each other, so each paragraph is taken once."""
    paragraphs = [each for topic in topics.values() for each in topic.split("\n\n")]
    return "\n\n".join(dict.fromkeys(paragraphs)).encode()


def train(model: Any, rows: torch.Tensor, steps: int, learning_rate: float, **options: Any) -> None:
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, learning_rate, betas=(0.9, 0.95), fused=True)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, WARM_UP_STEPS, steps)
    generator, epochs = torch.Generator().manual_seed(0), math.ceil(steps * BATCH / len(rows))
    order = torch.cat([torch.randperm(len(rows), generator=generator) for _ in range(epochs)])
    model.train()
    for batch in rows[order[: steps * BATCH]].split(BATCH):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(batch, labels=batch, **options).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


@torch.no_grad()
def loss_on(model: Any, rows: torch.Tensor) -> str:
    model.eval()
    losses = [
        F.cross_entropy(model(batch).logits[:, :-1].float().mT, batch[:, 1:], reduction="none")
        for batch in rows.split(BATCH)
    ]
    return f"{torch.cat(losses).mean().item():.4f}"


def tune(folder: str, format: Any, code: Text, english: Text, steps: int) -> list[str]:
    """A row of the table."""
    model = AutoModelForCausalLM.from_pretrained(
        folder,
        device_map=DEVICE,
        experts_implementation="moeconf",
        quantization_config=FrozenExpertsConfig(format) if format else None,
    )
    before = [loss_on(model, text.held_out) for text in (code, english)]
    transformers.set_seed(0)
    lora = peft.LoraConfig(
        r=RANK, lora_alpha=2 * RANK, target_modules=[], target_parameters=EXPERTS
    )
    model = peft.get_peft_model(model, lora)
    train(model, english.training, steps, 2e-3)
    return [format or "bf16", *before, loss_on(model, english.held_out)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--tuning-steps", type=int, default=80)
    parser.add_argument("--tiny", action="store_true", help="shrink all, for a dry run")
    args = parser.parse_args()

    register_transformers()
    transformers.logging.disable_progress_bar()
    code, english = split(standard_library_source()), split(language_reference())
    if args.tiny:
        code, english = (Text(text.training, text.held_out[:4]) for text in (code, english))
    sizes = SIZES | (TINY if args.tiny else {}) | {"vocab_size": 256}
    transformers.set_seed(0)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(
            make_config("qwen3-30b-a3b", **sizes), experts_implementation="moeconf"
        )
    train(model, code.training, args.steps, 1e-3, output_router_logits=True)

    title = (
        f"{measure.hardware() if DEVICE == 'cuda' else 'CPU'}: {model.num_parameters():,} weights, "
        f"{code.training.numel():,} bytes of code and {english.training.numel():,} of English"
    )
    measure.print_header(title, "experts", "code", "English", "English after LoRA")
    with tempfile.TemporaryDirectory() as folder:
        model.bfloat16().save_pretrained(folder)
        for format in None, *FORMATS:
            measure.print_row(tune(folder, format, code, english, args.tuning_steps))


if __name__ == "__main__":
    main()
