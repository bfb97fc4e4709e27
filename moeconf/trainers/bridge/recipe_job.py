"""The job of a launch: what its words state, above what its recipe is known to set.

A recipe is Python that users edit, and that changes from one version to the next. So its values
are never facts. They are open, and only build the config that `explain` and FIL011 use.
"""

from typing import Any

from moeconf.config.catalog import ARCHITECTURE
from moeconf.gaps import Gap, Missing
from moeconf.readers.misplaced import report_misplaced
from moeconf.readers.reading import File, Reading
from moeconf.readers.values import FIELDS, Place
from moeconf.rules.edits import CP, PP, TP
from moeconf.rules.files import MISPLACED_SETTING
from moeconf.syntax.hydra.tree import ABSENT
from moeconf.trainers.bridge import tables
from moeconf.trainers.bridge.adapters import DEFAULT_SHARING, SHARING_KEYS
from moeconf.trainers.bridge.job import is_idle, leave_to_the_recipe, override
from moeconf.trainers.bridge.launch import BridgeLaunch
from moeconf.trainers.bridge.paths import field_at
from moeconf.trainers.bridge.precision import QUANTIZATION
from moeconf.trainers.bridge.programs import Program
from moeconf.trainers.bridge.resuming import checkpoint_of
from moeconf.trainers.bridge.sections import mapping_at, read_sections
from moeconf.trainers.bridge.startup import finalize
from moeconf.trainers.bridge.writing import set_launch_writer
from moeconf.trainers.common.settings import Settings, add_model

_VPP = "virtual_pipeline_model_parallel_size"
_GRAPH_SCOPES = {"cuda_graph_modules", "cuda_graph_scope"}
_STAGES = (
    "pipeline_model_parallel_layout",
    "num_layers_in_first_pipeline_stage",
    "num_layers_in_last_pipeline_stage",
)


def read(launch: BridgeLaunch, file: File) -> Reading:
    settings = Settings(file._replace(document=launch.tree))
    reading, recipe = settings.reading, launch.recipe
    reading.findings += launch.remarks.findings
    reading.gaps += [
        gap for gap in launch.remarks.gaps if gap.kind is not Missing.GPU_COUNT or not file.env.gpus
    ]
    if launch.gpus:
        reading.gpus, reading.places["gpus"] = launch.gpus
    set_launch_writer(reading, launch)

    # A recipe may set a field that Megatron no longer has, which then does nothing.
    values = (recipe.values or {}).items()
    likely = {field: value for field, value in values if file.release.minor in FIELDS[field].span}
    if not launch.options_win:
        _apply_options(reading, launch, likely)
    _read_overrides(settings, launch, likely)
    if launch.options_win:
        _apply_options(reading, launch, likely)
    report_misplaced(reading, launch.tree, is_idle)
    override(reading, file.overrides)
    if "_peft_" in recipe.name:
        reading.values.setdefault("finetuning_type", "lora")
        if not any(f"peft.{key}" in launch.unknown for key in SHARING_KEYS):
            reading.values.setdefault("lora_expert_sharing", DEFAULT_SHARING)
    elif "_pretrain_" in recipe.name or ("_sft_" in recipe.name and recipe.values):
        reading.values.setdefault("finetuning_type", likely.get("finetuning_type", "full"))

    stated = set(reading.values)
    add_model(reading, file, mapping_at(settings, "model").get("hf_model_id") or recipe.model)
    leave_to_the_recipe(reading)
    of_any_recipe = tables.set_by_recipes() - ARCHITECTURE
    reading.leave_open(field for field in of_any_recipe if not FIELDS[field].deprecated)
    for field in likely.keys() - stated:  # where the recipe departs from its model
        if reading.values.get(field, likely[field]) != likely[field]:
            _forget(reading, field)
    if launch.options_win:
        _rebuild_layer_pattern(reading, launch)
    reading.checkpoint = checkpoint_of(settings.file, reading)
    finalize(reading)
    if recipe.values is None:
        reading.gaps.append(Gap(Missing.OTHER_RECIPE, recipe.name))
    else:
        reading.gaps.append(Gap(Missing.RECIPE, recipe.name))
        _assume(reading, launch, likely)
    return reading


def _apply_options(reading: Reading, launch: BridgeLaunch, likely: dict[str, Any]) -> None:
    for field, effect in launch.effects.items():
        option = effect.option
        if option.is_known and effect.is_certain:
            reading.set(field, effect.value, Place(option.location, option.spelling))
            continue
        _forget(reading, field)
        if option.is_known:
            likely[field] = effect.value
        else:
            likely[field] = ...


def _forget(reading: Reading, field: str) -> None:
    reading.values.pop(field, None)
    reading.places.pop(field, None)
    reading.leave_open([field])


def _read_overrides(settings: Settings, launch: BridgeLaunch, likely: dict[str, Any]) -> None:
    reading = settings.reading
    from_options = dict(reading.values), dict(reading.places)
    reading.values.clear()
    read_sections(settings, is_dump=False)
    if launch.program is not Program.PERFORMANCE:
        _take_length_from_the_dataset(settings, launch, likely)
    _drop_overwritten(settings, launch, likely)
    for field, value in from_options[0].items():
        if field not in reading.values and field not in reading.spoiled:
            reading.set(field, value, from_options[1][field])
    for key in launch.unknown:
        for field in _fields_behind(key):
            _forget(reading, field)
            likely[field] = ...


def _fields_behind(key: str) -> list[str]:
    match key:
        case "dataset.seq_length":
            return ["seq_length"]
        case "peft.dim":
            return ["lora_rank"]
        case "peft.dropout":
            return ["lora_dropout"]
        case "peft.share_expert_adapters" | "peft.experts_shared_outer_loras":
            return ["lora_expert_sharing"]
        case "mixed_precision":
            return sorted(QUANTIZATION)
    return [field_at(key) or key]


def _take_length_from_the_dataset(
    settings: Settings, launch: BridgeLaunch, likely: dict[str, Any]
) -> None:
    """run_recipe.py gives the model the data set's length, whatever the model's own key says."""
    reading, path = settings.reading, ("dataset", "seq_length")
    of_the_model = reading.values.pop("seq_length", None)
    reading.places.pop("seq_length", None)
    length = launch.tree.at(path)
    if length not in (ABSENT, None):
        reading.set("seq_length", length, settings.place(path, "", length))
    elif option := launch.options.get("seq_length"):
        length = option.value if option.is_known else of_the_model
    elif "dataset.seq_length" in launch.unknown:
        length = of_the_model
    else:
        length = likely.get("seq_length", of_the_model)
    if of_the_model not in (None, length):
        _report_overwritten(settings, "seq_length", "dataset")


def _drop_overwritten(settings: Settings, launch: BridgeLaunch, likely: dict[str, Any]) -> None:
    """The recipe's `mixed_precision` and `comm_overlap` overwrite `model` at start-up."""
    reading, tree = settings.reading, launch.tree
    for key in mapping_at(settings, "model").keys() & reading.values.keys():
        if key in launch.recipe.overlap:
            section = "comm_overlap"
        elif f"mixed_precision.{key}" in tables.KEYS:
            section = "mixed_precision"
        else:
            continue
        if reading.places.get(key, Place(None)).location != tree.location("model", key):
            continue  # the launch sets it in that section too
        if launch.recipe.values and reading.values[key] != likely.get(key, FIELDS[key].default):
            _report_overwritten(settings, key, section)
        _forget(reading, key)


def _report_overwritten(settings: Settings, key: str, section: str) -> None:
    message = f"model.{key} has no effect, since {section}.{key} overwrites it"
    location = settings.file.document.location("model", key)
    settings.reading.report(MISPLACED_SETTING, message, location, [key], f"Set {section}.{key}.")


def _rebuild_layer_pattern(reading: Reading, launch: BridgeLaunch) -> None:
    """`--num_layers` and `--first_k_dense_replace` put the dense layers first."""
    option = launch.options.get("first_k_dense_replace") or launch.options.get("num_layers")
    if option is None:
        return
    layers, pattern = reading.values.get("num_layers"), reading.values.get("moe_layer_freq")
    dense = pattern.count(0) if isinstance(pattern, list) else None
    if "first_k_dense_replace" in launch.options:
        dense = option.value
    _forget(reading, "moe_layer_freq")
    if type(layers) is int and type(dense) is int and 0 <= dense <= layers <= 10_000:
        pattern = [0] * dense + [1] * (layers - dense)
        reading.set("moe_layer_freq", pattern, Place(option.location, option.spelling))


def _assume(reading: Reading, launch: BridgeLaunch, likely: dict[str, Any]) -> None:
    """Give each open field the value that it has once Bridge has started the recipe."""
    stated = reading.values
    started = Reading()
    started.values = {field: value for field, value in likely.items() if value is not ...}
    if any(stated.get(size, likely.get(size)) != likely.get(size) for size in (PP, _VPP)):
        # The recipe's own stages are for its own sizes. Bridge rebuilds those of some recipes.
        for field in _STAGES:
            started.values.pop(field, None)
    if launch.recipe.is_benchmark:  # it is scaled to the GPUs
        started.values.pop("global_batch_size", None)
    started.values |= stated
    values = started.values
    values.setdefault(TP, 1)
    finalize(started)
    if not values.get("sequence_parallel"):
        values["tp_comm_overlap"] = stated.get("tp_comm_overlap", False)
    if values.get("cuda_graph_impl", "none") == "none" or stated.keys() & _GRAPH_SCOPES:
        for field in _GRAPH_SCOPES - stated.keys():
            values.pop(field, None)
    is_finetuning = "_pretrain_" not in launch.recipe.name and not launch.recipe.is_benchmark
    if is_finetuning and launch.program is not Program.PERFORMANCE and values.get(CP, 1) != 1:
        values |= {"calculate_per_token_loss": True, "ddp_average_in_collective": False}
    for field, value in values.items():
        if stated.get(field, ABSENT) != value and field not in reading.spoiled:
            stated.pop(field, None)
            reading.open[field] = value
