"""FP8 and FP4 recipes against the GPU and the shapes of the matrices."""

from collections.abc import Iterator
from typing import NamedTuple

from moeconf.config.subject import Subject
from moeconf.diagnostics import Edit
from moeconf.model.dtype import flagged_dtype
from moeconf.model.layers import dense_layers, is_plain_stack, linear_attention_layers
from moeconf.model.own_layers import is_replaced
from moeconf.rules.declare import Problem, Problems, launch_warning, stack_error
from moeconf.rules.edits import CP, changes
from moeconf.rules.launch.batches import sequence_lengths
from moeconf.rules.launch.examples import FP8, TENSOR_PARALLEL
from moeconf.rules.launch.ignored import unset
from moeconf.rules.launch.ignored.model import FP8_SETTINGS, QUANTIZATION_SETTINGS
from moeconf.rules.launch.widths import Width, mlp_widths, projection_widths


class Recipe(NamedTuple):
    """What Transformer Engine asks of the GPU and of a matrix product's dimensions."""

    oldest_gpu: tuple[int, int]
    generation: str
    width_step: int
    token_step: int
    first_gpu_without: tuple[int, int] | None = None


RECIPES = {
    "delayed": Recipe((8, 9), "Ada, Hopper", 16, 8),
    "tensorwise": Recipe((8, 9), "Ada, Hopper", 16, 8),
    "blockwise": Recipe((9, 0), "Hopper", 16, 8),
    "mxfp8": Recipe((10, 0), "Blackwell", 32, 32, (12, 0)),
    "nvfp4": Recipe((10, 0), "Blackwell", 16, 16),
}


def _recipe(c: Subject) -> tuple[str, tuple[str, str]] | None:
    """The built-in recipe that the layers run under, and the fields that select it."""
    if bool(c.fp8) == bool(c.fp4) or c.transformer_impl == "local":
        return None
    name = c.fp8_recipe if c.fp8 else c.fp4_recipe
    if name is None or name not in RECIPES:
        return None
    return name, ("fp8_recipe", "fp8") if c.fp8 else ("fp4_recipe", "fp4")


def _plainer_recipes(c: Subject) -> Iterator[Edit]:
    four_bits = changes(c, {"fp4": None, "fp4_param": False})
    eight_bits = {"fp8": c.fp8 or "hybrid", "fp8_recipe": "tensorwise", "fp8_output_proj": False}
    yield four_bits | changes(c, eight_bits)
    dependents = ("fp8_param", "fp8_output_proj", "moe_router_padding_for_quantization")
    deprecated = "moe_router_padding_for_fp8"
    yield four_bits | unset(
        c, ("fp8", *dependents, deprecated, *FP8_SETTINGS, *QUANTIZATION_SETTINGS)
    )


@stack_error(
    "QNT501",
    hint="Name a recipe, or remove the key to get the default one.",
    bad={**FP8, "fp8_recipe": None},
    good={"fp8_recipe": "delayed"},
)
def recipe_is_missing(c: Subject) -> Problems:
    """A null recipe does not select the default: it raises when the first layer is quantized."""
    for switch, default in (("fp8", "delayed"), ("fp4", "nvfp4")):
        field = f"{switch}_recipe"
        if getattr(c, switch) and getattr(c, field) is None:
            message = f"{switch} is on, but {field} is null"
            yield Problem(message, (field, switch), fixes=[{field: default}])


@stack_error(
    "QNT502",
    hint="Pick a recipe that the GPU has, or train in bf16.",
    bad={**FP8, "fp8_recipe": "mxfp8"},
    good={"fp8_recipe": "tensorwise"},
    env={"device": "h100"},
)
def gpu_lacks_the_recipe(c: Subject) -> Problems:
    """FP8 needs compute capability 8.9, block scaling 9.0, and MXFP8 and NVFP4 need 10.0.
    MXFP8 is missing again from 12.0 on. Transformer Engine looks on the first forward pass."""
    if not (selected := _recipe(c)):
        return
    name, fields = selected
    recipe = RECIPES[name]
    if c.device.type == "cpu" or c.capability < recipe.oldest_gpu:
        yield Problem(
            f"{fields[1]} with the {name} recipe needs {recipe.generation} or a later GPU, "
            f"but the device is {c.device.name}",
            (*reversed(fields), "device"),
            fixes=_plainer_recipes(c),
        )
    elif recipe.first_gpu_without and c.capability >= recipe.first_gpu_without:
        yield Problem(
            f"Transformer Engine has the {name} recipe only for data-centre {recipe.generation}, "
            f"but the device is {c.device.name}",
            (*fields, "device"),
            fixes=_plainer_recipes(c),
        )


def _quantized_layers(c: Subject) -> range:
    # Kitchen and per-module recipes may leave any matrix unquantized.
    if c.use_kitchen or c.quant_recipe is not None or not is_plain_stack(c):
        return range(0)
    if c.first_last_layers_bf16:
        return range(c.num_layers_at_start_in_bf16, c.num_layers - c.num_layers_at_end_in_bf16)
    return range(c.num_layers)


def _linear_attention_input(c: Subject) -> Width:
    """One projection makes the queries, keys, values and every gate."""
    heads = c.linear_num_value_heads or 0
    keys = (c.linear_num_key_heads or 0) * (c.linear_key_head_dim or 0)
    values = heads * (c.linear_value_head_dim or 0)
    gates = 2 * keys + values if c.experimental_attention_variant == "gdn2" else 2 * heads
    label = "linear attention's input projection"
    return Width(2 * keys + 2 * values + gates, "linear_num_value_heads", label=label)


def _quantized_widths(c: Subject, layers: range) -> Iterator[Width]:
    yield Width(c.hidden_size, "hidden_size", None, "hidden_size")
    if c.moe_latent_size and c.num_moe_experts:
        yield Width(c.moe_latent_size, "moe_latent_size", None)
    yield from mlp_widths(c, dense=any(layer in layers for layer in dense_layers(c)))
    is_linear = any(layer in layers for layer in linear_attention_layers(c))
    if is_linear and not is_replaced(c, "linear attention"):
        yield _linear_attention_input(c)
    if c.hidden_size % 32 == 0 or c.given.kv_channels:  # or hidden_size is the one mistake
        yield from (width for width in projection_widths(c) if width.field != "hidden_size")


@stack_error(
    "QNT503",
    hint="Lower the tensor-parallel size that splits it, or pad the width.",
    bad={**FP8, **TENSOR_PARALLEL, "ffn_hidden_size": 2080},
    good={"tensor_model_parallel_size": 2},
    topic="sizes",
)
def shard_is_not_aligned(c: Subject) -> Problems:
    """Quantized matrix products need widths that are multiples of 16, or of 32 under MXFP8. What
    counts is the slice on one rank. Megatron pads the number of tokens, but never a width."""
    if not (selected := _recipe(c)) or not (layers := _quantized_layers(c)):
        return
    name, switches = selected
    step = RECIPES[name].width_step
    for width in _quantized_widths(c, layers):
        shard, uneven = divmod(width.size, width.ranks(c))
        if shard % step and not uneven:
            ranks, fields, fixes = width.misfit(c, step)
            sliced = (
                f"{width} over {ranks} leaves {shard} on a rank, which"
                if shard < width.size
                else width
            )
            message = f"{sliced} is no multiple of the {step} that the {name} recipe needs"
            yield Problem(message, (*fields, *switches), fixes=fixes)


@stack_error(
    "QNT504",
    hint="Pick a seq_length that is a multiple of 32 x CP.",
    bad={**FP8, "seq_length": 1023, "micro_batch_size": 1},
    good={"seq_length": 1024},
    topic="sizes",
)
def tokens_are_not_aligned(c: Subject) -> Problems:
    """The tokens of a micro-batch are the rows of attention's matrix products. Only those on their
    way to an expert are padded."""
    if not (selected := _recipe(c)) or not _quantized_layers(c) or c.variable_seq_lengths:
        return
    name, switches = selected
    length, samples, step = c.seq_length, c.micro_batch_size, RECIPES[name].token_step
    if length and samples:
        positions, uneven = divmod(length, c.context_parallel_size)
        if positions * samples % step and not uneven:
            yield Problem(
                f"a micro-batch has {length} x {samples} / CP {c.context_parallel_size} = "
                f"{positions * samples} tokens, no multiple of the {step} that {name} needs",
                ("seq_length", "micro_batch_size", CP, *switches),
                fixes=sequence_lengths(c, length),
            )


@launch_warning(
    "NUM501",
    hint="Make params_dtype the dtype that the flag names.",
    bad={"bf16": True, "params_dtype": "float16"},
    good={"params_dtype": "bfloat16"},
)
def flag_and_dtype_disagree(c: Subject) -> Problems:
    """Megatron creates weights in params_dtype, and then casts the model as bf16 or fp16 asks. Two
    different 16-bit formats round the weights twice, and some buffers keep the first."""
    if (dtype := flagged_dtype(c)) and c.params_dtype not in (dtype, "float32"):
        flag = "bf16" if c.bf16 else "fp16"
        yield Problem(
            f"{flag} is on, so the model computes in {dtype}, but params_dtype is {c.params_dtype}",
            ("params_dtype", flag),
            fixes=[{"params_dtype": dtype}],
        )
