"""The job in a file of Megatron Bridge's: a dump of its whole config, or a recipe's overrides."""

from collections.abc import Mapping
from typing import Any

from moeconf.config.versions import Minor
from moeconf.readers.misplaced import is_unmistakable, report_misplaced
from moeconf.readers.reading import File, Reading
from moeconf.readers.values import FIELDS, LATENT_FIELDS, PRECISION, Place, takes
from moeconf.releases import release
from moeconf.rules.files import NOT_A_CONFIG
from moeconf.syntax.document import Path
from moeconf.syntax.limits import Unrelated
from moeconf.trainers.bridge.paths import field_at
from moeconf.trainers.bridge.precision import QUANTIZATION
from moeconf.trainers.bridge.resuming import READ_KEYS, checkpoint_of
from moeconf.trainers.bridge.sections import mapping_at, read_sections
from moeconf.trainers.bridge.startup import finalize
from moeconf.trainers.bridge.tables import SECTIONS
from moeconf.trainers.bridge.writing import set_writer
from moeconf.trainers.common.settings import Settings, add_model

_LEFT_TO_THE_RECIPE = """
    tensor_model_parallel_size pipeline_model_parallel_size virtual_pipeline_model_parallel_size
    context_parallel_size expert_model_parallel_size expert_tensor_parallel_size sequence_parallel
    pipeline_model_parallel_layout num_layers_in_first_pipeline_stage
    num_layers_in_last_pipeline_stage account_for_embedding_in_pipeline_split
    account_for_loss_in_pipeline_split overlap_p2p_comm batch_p2p_comm
    overlap_moe_expert_parallel_comm recompute_granularity recompute_method recompute_num_layers
    recompute_modules moe_token_dispatcher_type moe_flex_dispatcher_backend moe_grouped_gemm
    moe_router_dtype cuda_graph_impl calculate_per_token_loss cross_entropy_loss_fusion
    seq_length micro_batch_size global_batch_size finetuning_type
""".split()  # noqa: SIM905
"""The fields that are unknown, besides the precision, where a file of overrides is silent."""


def read(file: File) -> list[Reading]:
    settings = Settings(file)
    reading = settings.reading
    set_writer(reading, file)
    model = mapping_at(settings, "model")
    is_dump = "_target_" in model
    read_sections(settings, is_dump)
    if is_dump:
        version = file.version or reading.values.get("megatron_version")
        _drop_inert_values(reading, release(version).minor)
    else:
        report_misplaced(reading, file.document, is_idle)
    has_read_anything = reading.values or reading.findings or reading.open
    if not (has_read_anything or "hf_model_id" in model or file.overrides):
        message = "none of the file's keys is a setting of Megatron's, so nothing was checked"
        raise Unrelated(NOT_A_CONFIG, message, hint="Check that this is the file you meant.")
    override(reading, file.overrides)
    if is_dump:
        reading.fill_from(file.model)
    else:
        leave_to_the_recipe(reading)
        add_model(reading, file, model.get("hf_model_id"))
    train = mapping_at(settings, "train")
    if train.get("decrease_batch_size_if_needed") or train.get("rampup_batch_size"):
        reading.set("global_batch_size", None)
    reading.checkpoint = checkpoint_of(file, reading)
    reading.saves = bool(mapping_at(settings, "checkpoint").get("save"))
    finalize(reading)
    return [reading]


def leave_to_the_recipe(reading: Reading) -> None:
    reading.leave_open([*PRECISION, *QUANTIZATION, *_LEFT_TO_THE_RECIPE])


def is_idle(path: Path, field: str) -> bool:
    """Whether a field that stands at `path` is a mistake, since nothing reads it there."""
    if path[0] not in SECTIONS:
        return not str(path[0]).startswith(("_", "x-"))  # these hold anchors
    is_read = path[0] == "model" or field_at(".".join(map(str, path)))
    return not is_read and is_unmistakable(field)


def override(reading: Reading, overrides: Mapping[Any, Any]) -> None:
    for key, value in overrides.items():
        section, dot, _ = str(key).partition(".")
        field = field_at(key)
        if field is None and dot and section in SECTIONS and section != "model":
            if key not in READ_KEYS:
                reading.notes.append(f"{key} is no field, and went unchecked")
        else:
            reading.override({field or key: value})


def _drop_inert_values(reading: Reading, minor: Minor) -> None:
    """A dump holds every field, with the defaults of its day, whether the model reads it or not."""
    values = reading.values
    if not values.get("multi_latent_attention"):
        for name in LATENT_FIELDS:  # the provider's own rotary settings share these names
            values.pop(name, None)
    if values.get("transformer_impl") != "inference_optimized":
        for name in [name for name in values if name.startswith("inference_")]:
            if not (takes(name, values[name]) and FIELDS[name].exists(values[name], minor)):
                del values[name]
    for name in values:
        reading.places[name] = reading.places.get(name, Place(None))._replace(by_default=True)
    reading.implied.update(values)
