"""The job in a file of Megatron Bridge's."""

from collections.abc import Mapping
from typing import Any

from moeconf.config.catalog import JOB_SETTINGS
from moeconf.config.fields.job import OptimizerFields
from moeconf.config.plain import show
from moeconf.config.versions import Minor
from moeconf.readers.misplaced import is_unmistakable, report_misplaced
from moeconf.readers.reading import File, Reading
from moeconf.readers.values import FIELDS, LATENT_FIELDS, PRECISION, Place, takes
from moeconf.rules.files import NOT_A_CONFIG
from moeconf.syntax.document import Path
from moeconf.syntax.limits import Refusal
from moeconf.trainers.bridge.precision import QUANTIZATION, apply_recipe
from moeconf.trainers.bridge.rules import BAD_BRIDGE_SECTION
from moeconf.trainers.bridge.writing import set_writer
from moeconf.trainers.common.settings import Settings, add_model

_SET_BY_RECIPES = (
    PRECISION
    | QUANTIZATION
    | frozenset(
        """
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
    )
)
SECTIONS = frozenset(
    """
    model train optimizer scheduler ddp dataset logger tokenizer checkpoint rng mixed_precision peft
    validation dist comm_overlap profiling rerun_state_machine ft straggler nvrx_straggler
    inprocess_restart tensor_inspect env_vars optimizer_config_override_provider
    """.split()  # noqa: SIM905
)
_FROM_TRAIN = ("micro_batch_size", "global_batch_size")
_JOB_SECTIONS = ("optimizer", "ddp", "dist", "mixed_precision")
_OF_THE_OPTIMIZER = ("optimizer", "use_distributed", "use_precision", "main_", "exp_avg")
_RENAMED = {
    "fp8_param_gather": "fp8_param",
    "fp4_param_gather": "fp4_param",
    "rope_scaling": "use_rope_scaling",
}
_DTYPES = [
    ("float32", "fp32", "float"),
    ("bfloat16", "bf16"),
    ("float16", "fp16", "half"),
    ("fp8", "uint8"),
]
_ATTENTION_BACKENDS = dict(enumerate(["flash", "fused", "unfused", "local", "auto"], start=1))


class _Opaque(Exception):
    """An object that its dump does not describe."""


def read(file: File) -> list[Reading]:
    settings, root = Settings(file), file.document.root
    reading = settings.reading
    set_writer(reading, file, section_of)
    model = _section(settings, "model")
    is_dump = "_target_" in model
    _read_model_section(settings, model, is_dump)
    for key, value in _section(settings, "train").items():
        if key in _FROM_TRAIN:
            _take(settings, key, value, ("train", key))
    _read_job_settings(settings)
    _read_precision(settings, root.get("mixed_precision"))
    _read_overlap(settings, _section(settings, "comm_overlap"), is_dump)
    if is_dump:
        _drop_inert_values(reading, file.release.minor)
    else:
        report_misplaced(reading, file.document, _is_idle)
    names_a_model = "hf_model_id" in model
    if not (reading.values or reading.findings or reading.open or names_a_model or file.overrides):
        message = "none of the file's keys is a setting of Megatron's, so nothing was checked"
        raise Refusal(NOT_A_CONFIG, message, hint="Check that this is the file you meant.")
    _override(reading, file.overrides)
    if is_dump:
        reading.fill_from(file.model)
    else:
        reading.leave_open(_SET_BY_RECIPES)
        add_model(reading, file, model.get("hf_model_id"))
    train = root.get("train") if isinstance(root.get("train"), dict) else {}
    if train.get("decrease_batch_size_if_needed") or train.get("rampup_batch_size"):
        reading.set("global_batch_size", None)
    finalize(reading)
    return [reading]


def _is_idle(path: Path, field: str) -> bool:
    if path[0] not in SECTIONS:
        return not str(path[0]).startswith(("_", "x-"))
    is_read = path[0] == "model" or field_at(".".join(map(str, path)))
    return not is_read and is_unmistakable(field)


def section_of(field: str) -> str:
    if field == "use_tp_pp_dp_mapping":
        return "dist"
    if field in OptimizerFields.__annotations__:
        return "optimizer" if field.startswith(_OF_THE_OPTIMIZER) else "ddp"
    return "train" if field in _FROM_TRAIN else "model"


def field_at(path: Any) -> str | None:
    """The field that a dotted path into Bridge's config sets, such as `model.hidden_size`."""
    section, _, key = str(path).partition(".")
    key = _RENAMED.get(key, key)
    keys = dict.fromkeys(_JOB_SECTIONS, JOB_SETTINGS) | {"train": _FROM_TRAIN}
    sets_fields = section in ("model", "mixed_precision", "comm_overlap")
    return key if key in (FIELDS if sets_fields else keys.get(section, ())) else None


def _override(reading: Reading, overrides: Mapping[Any, Any]) -> None:
    for key, value in overrides.items():
        section, dot, _ = str(key).partition(".")
        if dot and section in SECTIONS and section != "model" and not field_at(key):
            reading.notes.append(f"{key} is no field, and went unchecked")
        else:
            reading.override({field_at(key) or key: value})


def _section(settings: Settings, name: str) -> dict[Any, Any]:
    section = settings.file.document.root.get(name)
    if section is not None and not isinstance(section, dict):
        location = settings.file.document.location(name)
        settings.reading.report(
            BAD_BRIDGE_SECTION, f"{name} is {show(section)}, not a mapping", location
        )
    return section if isinstance(section, dict) else {}


def _read_model_section(settings: Settings, model: dict[Any, Any], is_dump: bool) -> None:
    # Newer dumps keep Megatron's config in a section of its own.
    inner = model.get("transformer")
    entries: list[tuple[Path, Any]] = [
        (("model", key), value) for key, value in model.items() if key != "transformer"
    ]
    if isinstance(inner, dict):
        entries += [(("model", "transformer", key), value) for key, value in inner.items()]
    passed_over = []
    for path, value in entries:
        key = "use_rope_scaling" if path[-1] == "rope_scaling" else path[-1]
        if key == "make_vocab_size_divisible_by" and not model.get("should_pad_vocab"):
            continue
        if key in FIELDS:
            _take(settings, key, value, path)
        elif not str(key).startswith("_") and (
            is_dump
            or not settings.report_if_misspelt(key, FIELDS, settings.place(path, key, value))
        ):
            passed_over.append(str(key))
    if passed_over:
        listed = ", ".join(passed_over[:5]) + (", ..." if len(passed_over) > 5 else "")
        settings.reading.notes.append(
            f"keys of model that are no fields went unchecked ({len(passed_over)}): {listed}"
        )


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


def _take(settings: Settings, field: str, value: Any, path: Path) -> None:
    value = settings.resolve(value, path, field)
    if field not in settings.reading.spoiled:
        set_field(settings.reading, field, value, settings.place(path, field, value))


def set_field(reading: Reading, field: str, value: Any, place: Place) -> None:
    """Set a field from Bridge's spelling of its value."""
    try:
        value = _by_name(value, field)
    except _Opaque:
        reading.values.pop(field, None)
        if not field.endswith(("_func", "init_method")) or field == "activation_func":
            reading.leave_open([field])
            reading.notes.append(f"{field} is an object that moeconf does not know")
        return
    # Bridge converts the names of torch's dtypes. A field that holds text gets it as it is.
    holds_dtype = field.endswith("_dtype") and (field in JOB_SETTINGS or takes(field, "bfloat16"))
    if holds_dtype and isinstance(value, str):
        value = _dtype_for(field, value)
    if value is None and not takes(field, None):  # Bridge's providers leave it to Megatron
        reading.values.pop(field, None)
    else:
        reading.set(field, value, place)


def _dtype_for(field: str, name: str) -> str:
    """The name by which a field knows a dtype."""
    name = name.removeprefix("torch.")
    names = next((names for names in _DTYPES if name in names), ())
    return next((other for other in names if takes(field, other)), name)


def _by_name(value: Any, field: str) -> Any:
    """Replace `{_target_: torch.bfloat16}` by its name. Nothing is imported or called."""
    if isinstance(value, list):
        return [_by_name(entry, field) for entry in value]
    if not (isinstance(value, dict) and "_target_" in value):
        return value
    name = str(value["_target_"]).rpartition(".")[2]
    arguments = {key: entry for key, entry in value.items() if not str(key).startswith("_")}
    candidates = [value.get("_name_"), _dtype_for(field, name), arguments.get("input_data")]
    match name, value.get("_args_"):
        case "AttnBackend", [int(number)]:
            candidates.append(_ATTENTION_BACKENDS.get(number))
        case "normal_", _:
            candidates.append({"std": arguments.get("std")})
        case "WideResidualConfig", _:
            return arguments
    for candidate in filter(None, candidates):
        if field != "quant_recipe" and (takes(field, candidate) or takes(field, [candidate])):
            return candidate
    raise _Opaque


def _read_precision(settings: Settings, precision: Any) -> None:
    """`mixed_precision` overwrites `model` at start-up, nulls included."""
    path = ("mixed_precision",)
    if isinstance(precision, dict):
        for key, value in precision.items():
            field = _RENAMED.get(key, key)
            if field in FIELDS and (key == field or not precision.get(field)):
                _take(settings, field, value, (*path, key))
    elif precision is not None:
        name = settings.resolve(precision, path, "params_dtype")
        apply_recipe(settings.reading, name, settings.place(path, "", name))


def _read_overlap(settings: Settings, overlap: dict[Any, Any], is_dump: bool) -> None:
    """`comm_overlap` overwrites `model` too, but a null there lets Bridge decide."""
    reading = settings.reading
    if overlap and is_dump:
        pipelined = reading.values.get("pipeline_model_parallel_size", 1) != 1
        interleaved = reading.values.get("virtual_pipeline_model_parallel_size") not in (None, 1)
        reading.set("overlap_p2p_comm", pipelined and interleaved)
        reading.set("batch_p2p_comm", pipelined and not interleaved)
    for key, value in overlap.items():
        if key in FIELDS and value is not None:
            _take(settings, key, value, ("comm_overlap", key))
    unsplit = reading.values.get("tensor_model_parallel_size") == 1
    if overlap.get("tp_comm_overlap") and (
        unsplit or reading.values.get("sequence_parallel") is False
    ):
        reading.set("tp_comm_overlap", False)
        reading.notes.append("Bridge turns tp_comm_overlap off without sequence parallelism")


def _read_job_settings(settings: Settings) -> None:
    root, reading = settings.file.document.root, settings.reading
    for name in _JOB_SECTIONS:
        for key, value in root[name].items() if isinstance(root.get(name), dict) else ():
            # Two sections may hold one switch, and either turns it on.
            if key in JOB_SETTINGS and reading.values.get(key) is not True:
                _take(settings, key, value, (name, key))
            elif key == "average_in_collective":
                _take(settings, "ddp_average_in_collective", value, (name, key))
            elif key == "grad_reduce_in_fp32" and isinstance(value, bool):
                _take(settings, "grad_reduce_in_bf16", not value, (name, key))
    if peft := root.get("peft"):
        reading.set("finetuning_type", "lora")
        if isinstance(peft, dict):
            _take(settings, "lora_rank", peft.get("dim"), ("peft", "dim"))


def finalize(reading: Reading) -> None:
    """Make the adjustments that Bridge makes before it lets Megatron check a config."""
    values = reading.values
    if values.get("pipeline_dtype") is None and takes("params_dtype", values.get("params_dtype")):
        reading.set("pipeline_dtype", values["params_dtype"])
    if values.get("tensor_model_parallel_size") == 1:
        if values.get("sequence_parallel") is True:
            reading.set("sequence_parallel", False)
            reading.notes.append("sequence_parallel is turned off at a tensor-parallel size of 1")
        if "expert_tensor_parallel_size" in reading.open:
            values.setdefault("expert_tensor_parallel_size", 1)
    if values.get("expert_model_parallel_size", 1) != 1:
        if "expert_tensor_parallel_size" in reading.open:
            reading.open["expert_tensor_parallel_size"] = 1
        elif values.get("expert_tensor_parallel_size") is None:
            reading.set("expert_tensor_parallel_size", 1)
