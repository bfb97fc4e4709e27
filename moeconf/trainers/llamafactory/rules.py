"""LlamaFactory's own checks."""

import math

from moeconf.config.plain import show
from moeconf.config.subject import Subject
from moeconf.rules.declare import Problems, launch_error, reported, schema_error
from moeconf.rules.edits import CP, EP, PP, TP
from moeconf.trainers.llamafactory.view import LlamaFactoryView


@schema_error(
    "LLF001",
    hint="Correct the setting.",
    bad="model_name_or_path: Qwen/Qwen3-8B\nsequence_parallel: true",
    scope="llamafactory",
    spoils=("recompute_num_layers",),
)
def bad_llamafactory_setting(c: Subject) -> Problems:
    """LlamaFactory checks its Megatron settings as it starts, and refuses keys that it lacks."""
    factory = LlamaFactoryView.of(c)
    if factory.uses_mcore_adapter:
        return
    if factory.recompute_num_layers == 0 and factory.recompute_num_layers is not False:
        message = "recompute_num_layers must be at least 1, not 0"
        yield factory.problem(message, "recompute_num_layers")
    if factory.sequence_parallel is True and factory.tensor_model_parallel_size == 1:
        yield factory.problem(
            f"sequence_parallel is on, which needs a {TP} above 1",
            "sequence_parallel",
            TP,
            hint="Turn it off. Only the mcore_adapter back end (--var USE_MCA=1) does that itself.",
            fix={"sequence_parallel": False},
        )


BAD_EXTRA_CONFIG = reported(
    "LLF002",
    "bad_extra_config",
    "extra_config is a JSON object, or the path of one, whose keys are paths into Bridge's config.",
    'Write it as \'{"model.moe_router_topk": 4, "train.train_iters": 100}\'.',
)
_WITH_BRIDGE = "model_name_or_path: Qwen/Qwen3-8B\nmixed_precision: bf16_mixed\n"


@schema_error(
    "LLF003",
    hint="Change the setting, or train with another back end.",
    bad=_WITH_BRIDGE + "stage: dpo",
    scope="llamafactory",
)
def not_with_the_bridge_back_end(c: Subject) -> Problems:
    """LlamaFactory's Bridge back end does pre-training and SFT, in full or with LoRA, on a model
    that is not quantized, and without DeepSpeed."""
    factory = LlamaFactoryView.of(c)
    if not factory.uses_bridge:
        return
    for key, value, taken in (
        ("stage", factory.stage, ("pt", "sft")),
        ("finetuning_type", factory.finetuning_type, ("full", "lora")),
        ("quantization_bit", factory.quantization_bit, (None,)),
        ("deepspeed", factory.deepspeed, (None,)),
    ):
        if value not in taken:
            yield factory.problem(f"the Bridge back end refuses {key}: {show(value)}", key)


@launch_error(
    "LLF004",
    hint="Lower one of these sizes, or run on a multiple of their product.",
    bad=_WITH_BRIDGE + f"{TP}: 2\n{EP}: 8",
    env={"gpus": 8},
    scope="llamafactory",
)
def sizes_multiply_under_bridge(c: Subject) -> Problems:
    """LlamaFactory wants the GPU count to be a multiple of TP x PP x CP x EP, although Megatron
    itself would lay the experts over the same ranks as TP and CP."""
    factory = LlamaFactoryView.of(c)
    stated = {
        EP: factory.expert_model_parallel_size,
        TP: factory.tensor_model_parallel_size,
        PP: factory.pipeline_model_parallel_size,
        CP: factory.context_parallel_size,
    }
    sizes = {key: size for key, size in stated.items() if type(size) is int and size > 0}
    if not factory.uses_bridge or len(sizes) < len(stated):
        return
    product = math.prod(sizes.values())
    if c.gpus % product:
        message = f"TP x PP x CP x EP = {product}, which does not divide the {c.gpus} GPUs"
        halved = [{key: size // 2} for key, size in sizes.items() if size % 2 == 0]
        yield factory.problem(message, *sizes)._replace(fixes=halved)
