"""From ms-swift's options to the fields that it hands to Megatron, through mcore-bridge."""

import contextlib
import functools
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from moeconf.config.catalog import ARCHITECTURE
from moeconf.config.layout import LayoutError, parse_layout
from moeconf.config.plain import show
from moeconf.config.subject import Unknown
from moeconf.diagnostics import Location
from moeconf.gaps import Gap, Missing
from moeconf.model import rollout
from moeconf.model.own_layers import PACKED, Packing
from moeconf.model.trainer_stack import ADAPTERS, BUILT_BY_BRIDGE, MASKS_PADDING, Adapters
from moeconf.readers.reading import File, Pin, Reading
from moeconf.readers.spelling import as_override
from moeconf.readers.values import FIELDS, PRECISION, Place
from moeconf.releases import release
from moeconf.rules.edits import PP, TP, VPP
from moeconf.syntax.limits import Refusal
from moeconf.syntax.parsing import parse_document
from moeconf.syntax.source import Source
from moeconf.trainers.common.settings import find_architecture
from moeconf.trainers.swift import rules, table
from moeconf.trainers.swift.engine import engine_of
from moeconf.trainers.swift.options import UNKNOWN, Parsed
from moeconf.trainers.swift.resuming import checkpoint_of
from moeconf.trainers.swift.view import SwiftJob, SwiftView

if TYPE_CHECKING:
    from moeconf.model.phases import Run

_BALANCING = "moe_router_load_balancing_type"
_SET_BY_THE_BRIDGE = ("variable_seq_lengths", "persist_layer_norm", "deallocate_pipeline_outputs")
_TO_BUILD_WITH = ("moe_token_dispatcher_type", "expert_tensor_parallel_size", "moe_router_dtype")
"""Where these are open, Megatron's own defaults would not do."""
_DTYPES = ("bfloat16", "float16", "float32")
_FREEZING = (
    "freeze_llm",
    "freeze_parameters",
    "freeze_parameters_regex",
    "freeze_parameters_ratio",
)


def fill(parsed: Parsed, file: File) -> Reading:
    reading = parsed.reading
    reading.pin = Pin("ms-swift 3", "0.15") if parsed.is_version_3 else Pin("ms-swift", "0.18")
    overrides = parsed.override(file.overrides)
    reading.checkpoint = checkpoint_of(parsed)
    for field in parsed.values.keys() & FIELDS.keys():
        reading.set(field, parsed.values[field], parsed.places[field])
    model = _add_model(parsed, file)
    _set_defaults(parsed)
    _translate_values(parsed)
    _set_precision(parsed, model)
    _set_schedule(reading)
    _set_length(parsed)
    _set_trained_weights(parsed)
    _set_optimizer(parsed)
    _follow_the_model(parsed)
    _drop_fields_of_other_releases(parsed, file)
    own = {name: parsed[name] for name in table.OWN if parsed[name] is not UNKNOWN}
    locations = {name: place.location for name, place in parsed.places.items()}
    reading.views[SwiftView.scope] = SwiftView(own | {"on_ray": bool(parsed.ray)}, locations)
    if switch := next((name for name in ("packing", "padding_free") if own.get(name)), None):
        reading.views[PACKED] = Packing(switch, locations.get(switch))
    elif own.get("padding_free") is False:
        reading.views[MASKS_PADDING] = True
    if own.get("target_modules") and own.get("target_regex", UNKNOWN) is None:
        reading.views[ADAPTERS] = _adapters(own["target_modules"])
    _add_extra_kwargs(parsed, file)
    reading.override(overrides)
    if not reading.values.get("forward_only"):
        _add_phases(parsed, file, locations)
    return reading


def _add_phases(parsed: Parsed, file: File, locations: Mapping[str, Location | None]) -> None:
    reading = parsed.reading
    without_megatrons = (reading.variables or {}).get("USE_MCORE_GDN", "").lower() in ("0", "false")
    job = SwiftJob(
        reading.views[SwiftView.scope],
        fields=reading.values,
        locations=locations,
        ray=parsed.ray,
        precision=reading.stored_precision,
        seq_length=file.overrides.get("seq_length"),
        find_model=functools.partial(_fields_of_model, file),
        has_unsplit_linear_attention=parsed.is_version_3 or without_megatrons,
    )
    with contextlib.suppress(Unknown):
        if engine := engine_of(job, for_layout=True):
            reading.views[rollout.SCOPE] = engine
    reading.phases = functools.partial(_phases, job)


def _phases(job: SwiftJob) -> "Run":
    from moeconf.trainers.swift.phases import declare

    return declare(job)


def _fields_of_model(file: File, name: str) -> Mapping[str, Any] | None:
    file = file._replace(model=None)  # --model stands for the one that is trained
    model = find_architecture(Reading(), file, _in_modelscope_cache(file, name))
    return model.values if model else None


def _derive(reading: Reading, field: str, value: Any) -> None:
    """Set a value that the user did not write. If it is `UNKNOWN`, leave the field open."""
    if value is UNKNOWN:
        reading.values.pop(field, None)
        reading.leave_open([field])
    elif field not in reading.spoiled:
        spelling = f"ms-swift sets {as_override(field, value)}"
        reading.set(field, value, Place(None, spelling, by_default=True))


def _if_known(source: Any, value: Any) -> Any:
    """A value that was worked out from `source`, unless that is unknown."""
    return UNKNOWN if source is UNKNOWN else value


def _add_model(parsed: Parsed, file: File) -> Reading | None:
    reading = parsed.reading
    model = find_architecture(reading, file, _in_modelscope_cache(file, parsed["model"]))
    if model is None:
        reading.leave_open([*ARCHITECTURE, _BALANCING])
    reading.fill_from(model)
    if isinstance(teacher := parsed["teacher_model"], str):
        reading.notes.append(f"the teacher, {teacher}, counts only for memory")
    return model


def _in_modelscope_cache(file: File, name: Any) -> Any:
    """The folder to which ms-swift has downloaded the model, or else the name as it is."""
    if not isinstance(name, str) or file.find(name, "config.json"):
        return name
    cache = file.variable("MODELSCOPE_CACHE") or "~/.cache/modelscope/hub"
    for spelling in (name, name.replace(".", "___")):
        folder = f"{cache}/models/{spelling}"
        if file.find(folder, "config.json"):
            return folder
    return name


def _set_defaults(parsed: Parsed) -> None:
    """They replace what the model says, such as its MTP layers and its auxiliary loss."""
    reading = parsed.reading
    for field in table.FIELD_OF.values():
        stays_the_models = field == _BALANCING and parsed[field] is None
        if field not in parsed.values and not stays_the_models:
            _derive(reading, field, parsed[field])
    for field in (parsed.unknown & FIELDS.keys()) - parsed.values.keys():
        _derive(reading, field, UNKNOWN)
    for field in reading.open.keys() & _TO_BUILD_WITH:
        reading.open[field] = parsed.defaults[field]
    for field in _SET_BY_THE_BRIDGE:
        _derive(reading, field, table.bridge_default(field))
    if parsed["bridge_backend"] != "megatron-bridge":  # mcore-bridge has modules of its own
        _derive(reading, "custom_layer_spec", True)
    else:
        reading.views[BUILT_BY_BRIDGE] = True


def _translate_values(parsed: Parsed) -> None:
    """Where ms-swift says a thing otherwise than Megatron does."""
    reading, values = parsed.reading, parsed.reading.values
    for field in ("recompute_granularity", "moe_router_dtype"):
        if values.get(field) == "none":
            values[field] = None
    if values.get("attention_backend") in ("flash_2", "flash_3", "flash_4"):
        values["attention_backend"] = "flash"
    if values.get("calculate_per_token_loss", UNKNOWN) is None:
        _derive(reading, "calculate_per_token_loss", _predicts_tokens(parsed))
    if parsed["mtp_shared_weights"] is True and values.get("mtp_num_layers"):
        values["mtp_num_layers"] = 1
    if parsed["router_replay_mode"] in ("R2", "R3"):
        _derive(reading, "moe_enable_routing_replay", True)


def _predicts_tokens(parsed: Parsed) -> Any:
    task, method = parsed["task_type"], parsed["rlhf_type"]
    if UNKNOWN in (task, method):
        return UNKNOWN
    return task in (None, "causal_lm") and method is None


def _set_precision(parsed: Parsed, model: Reading | None) -> None:
    """Each of bf16 and fp16 that is not given follows torch_dtype."""
    reading = parsed.reading
    dtype = _torch_dtype(parsed, model)
    if parsed["bf16"] is None:
        _derive(reading, "bf16", _if_known(dtype, dtype == "bfloat16"))
    if parsed["fp16"] is None:
        _derive(reading, "fp16", _if_known(dtype, dtype in ("float16", "float32")))
    fp16 = reading.values.get("fp16")
    if fp16 is True:
        dtype = "float16"
    elif reading.values.get("bf16") is True:
        dtype = "bfloat16"
    for field in PRECISION - {"bf16", "fp16"}:
        _derive(reading, field, dtype)
    if parsed["apply_query_key_layer_scaling"] is None:
        _derive(reading, "apply_query_key_layer_scaling", fp16 if type(fp16) is bool else UNKNOWN)


def _torch_dtype(parsed: Parsed, model: Reading | None) -> Any:
    """The option's value, or else the model's."""
    of_the_model = model.values.get("params_dtype", UNKNOWN) if model else UNKNOWN
    dtype = parsed["torch_dtype"] or of_the_model
    if dtype is UNKNOWN or dtype in _DTYPES:
        return dtype
    message = f"torch_dtype must be one of {', '.join(_DTYPES)}, not {show(dtype)}"
    place = parsed.places.get("torch_dtype", Place(None))
    parsed.reading.report(rules.BAD_VALUE, message, place.location, ["torch_dtype"])
    return UNKNOWN


def _set_schedule(reading: Reading) -> None:
    values = reading.values
    layout = values.get("pipeline_model_parallel_layout", UNKNOWN)
    if layout is not None:
        _derive(reading, VPP, _chunks_in(layout, values.get(PP)))
    if values.get(VPP) == 1:
        values[VPP] = None
    chunks = values.get(VPP, UNKNOWN)
    if chunks is None or chunks is UNKNOWN:
        _derive(reading, "overlap_p2p_comm", _if_known(chunks, False))
    overlap = values.get("overlap_p2p_comm", UNKNOWN)
    if overlap is True or values.get("batch_p2p_comm", UNKNOWN) is None:
        _derive(reading, "batch_p2p_comm", _if_known(overlap, not overlap))
    ranks = values.get(TP, UNKNOWN)
    if values.get("sequence_parallel") is True and ranks in (1, UNKNOWN):
        _derive(reading, "sequence_parallel", _if_known(ranks, False))


def _chunks_in(layout: Any, stages: Any) -> Any:
    """How many chunks of a layout each pipeline stage gets."""
    if not isinstance(layout, str) or type(stages) is not int or stages < 1:
        return UNKNOWN
    try:
        return len(parse_layout(layout).stages) // stages or None
    except LayoutError:
        return UNKNOWN


def _set_length(parsed: Parsed) -> None:
    reading = parsed.reading
    option = "packing_length" if "packing_length" in parsed.places else "max_length"
    if option in parsed.values:
        reading.set("seq_length", parsed[option], parsed.places[option])
    elif "seq_length" not in reading.values:  # the longest that the model takes
        reading.leave_open(["seq_length"])


def _adapters(targets: list[str]) -> Adapters:
    """PEFT takes a module whose name ends in one of the targets."""
    if "all-linear" in targets:
        return Adapters(made_by="peft")
    return Adapters(tuple(f"*.{target}" for target in targets), made_by="peft")


def _set_trained_weights(parsed: Parsed) -> None:
    tuner = parsed["tuner_type"]
    loads_adapters = "adapters" in parsed.places or "mcore_adapter" in parsed.places
    if tuner in ("lora", "lora_llm") or loads_adapters:
        _derive(parsed.reading, "finetuning_type", "lora")
        _derive(parsed.reading, "lora_expert_sharing", "none")
    elif tuner is UNKNOWN:
        _derive(parsed.reading, "finetuning_type", UNKNOWN)
    else:
        freezes = any(parsed.values.get(option) for option in _FREEZING)
        _derive(parsed.reading, "finetuning_type", "freeze" if freezes else "full")
        for field in "lora_rank", "lora_dropout":
            parsed.reading.values.pop(field, None)


def _set_optimizer(parsed: Parsed) -> None:
    reading, values = parsed.reading, parsed.reading.values
    if values.get("optimizer") in ("muon", "dist_muon"):
        _derive(reading, "use_distributed_optimizer", False)
    elif values.get("use_megatron_fsdp") is True:
        _derive(reading, "use_distributed_optimizer", True)
    for field, switch in (
        ("data_parallel_sharding_strategy", "use_megatron_fsdp"),
        ("optimizer_offload_fraction", "optimizer_cpu_offload"),
    ):
        if values.get(switch) is False and field not in parsed.values:
            values.pop(field, None)
    _derive(reading, "grad_reduce_in_bf16", _reduces_in_bf16(parsed))


def _reduces_in_bf16(parsed: Parsed) -> Any:
    values = parsed.reading.values
    in_fp32 = parsed["accumulate_allreduce_grads_in_fp32"]
    dtype = values.get("main_grads_dtype", UNKNOWN)
    if UNKNOWN in (in_fp32, dtype):
        return UNKNOWN
    return not in_fp32 and dtype == "bf16" and values.get("fp16") is not True


def _follow_the_model(parsed: Parsed) -> None:
    """What ms-swift turns off by itself where the model cannot use it."""
    reading, values = parsed.reading, parsed.reading.values
    if parsed["rlhf_type"] == "rm" or parsed["task_type"] in ("seq_cls", "embedding"):
        _derive(reading, "share_embeddings_and_output_weights", False)
    if "num_layers" in reading.open:
        return
    if values.get("position_embedding_type", "rope") not in ("rope", "yarn"):
        _derive(reading, "apply_rope_fusion", False)
    if values.get("activation_func") != "silu" and not values.get("add_bias_linear"):
        _derive(reading, "bias_activation_fusion", False)
    if values.get("num_moe_experts"):
        if values.get("add_bias_linear") and values.get("moe_grouped_gemm"):
            _derive(reading, "bias_dropout_fusion", False)
        return
    for field in ("expert_model_parallel_size", "expert_tensor_parallel_size"):
        size = values.get(field)
        if type(size) is int and size > 1 and "num_moe_experts" not in reading.spoiled:
            message = f"the model has no experts, so ms-swift takes {field} {size} as 1"
            reading.report(rules.NO_EFFECT, message, reading.places[field].location, [field])
            _derive(reading, field, 1)


def _drop_fields_of_other_releases(parsed: Parsed, file: File) -> None:
    """ms-swift passes on only those options for which the installed Megatron has a field."""
    reading = parsed.reading
    minor = release(file.version or (reading.pin and reading.pin.version)).minor
    for field, value in parsed.values.items():
        if field not in table.FIELD_OF.values() or minor in FIELDS[field].span:
            continue
        del reading.values[field]
        if value != parsed.defaults[field]:
            message = f"Megatron {FIELDS[field].span.absence(field, minor)}"
            hint = "If the job runs on another release, name it with --megatron."
            reading.report(rules.NO_EFFECT, message, parsed.places[field].location, [field], hint)


def _add_extra_kwargs(parsed: Parsed, file: File) -> None:
    """megatron_extra_kwargs is JSON, or the path of some, and has the last word."""
    reading, text = parsed.reading, parsed.values.get("megatron_extra_kwargs")
    if text is None:
        return
    location = parsed.places["megatron_extra_kwargs"].location
    try:
        path = file.find(text)
        # YAML takes the slips in quoting that ms-swift repairs, too.
        entries = parse_document(file.loader.read(path) if path else Source("JSON", text)).root
    except Refusal:
        entries = None
    if not isinstance(entries, dict):
        reading.gaps.append(Gap(Missing.MALFORMED, f"megatron_extra_kwargs, {show(text)}"))
        return
    for key, value in entries.items():
        written = f"{json.dumps(str(key))}: {show(value)} in megatron_extra_kwargs"
        place = Place(location, written)
        if key in FIELDS and key not in file.overrides:
            reading.set(key, value, place)
        elif key not in FIELDS and not parsed.settings.report_if_misspelt(key, FIELDS, place):
            reading.notes.append(f"{key} in megatron_extra_kwargs is no field, and went unchecked")
