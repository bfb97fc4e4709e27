"""From ms-swift's options to the fields that it hands to Megatron, through mcore-bridge."""

import contextlib
import json
from typing import Any

from moeconf.config.catalog import ARCHITECTURE
from moeconf.config.layout import LayoutError, parse_layout
from moeconf.config.plain import show
from moeconf.gaps import Gap, Missing
from moeconf.readers.reading import File, Pin, Reading
from moeconf.readers.spelling import as_override
from moeconf.readers.values import FIELDS, PRECISION, Place
from moeconf.releases import release
from moeconf.rules.edits import PP, TP, VPP
from moeconf.syntax.limits import Refusal
from moeconf.syntax.parsing import parse_document
from moeconf.syntax.source import Source
from moeconf.trainers.common.settings import find_architecture
from moeconf.trainers.common.view import TrainerSettings
from moeconf.trainers.swift import rules, table
from moeconf.trainers.swift.options import Parsed

_BALANCING = "moe_router_load_balancing_type"
_ALWAYS = ("variable_seq_lengths", "persist_layer_norm", "deallocate_pipeline_outputs")
_TO_BUILD_WITH = ("moe_token_dispatcher_type", "expert_tensor_parallel_size", "moe_router_dtype")
"""Where these are open, Megatron's own defaults would not do."""
_DTYPES = ("bfloat16", "float16", "float32")


def fill(parsed: Parsed, file: File) -> Reading:
    reading = parsed.reading
    reading.pin = Pin("ms-swift 3", "0.15") if parsed.is_version_3 else Pin("ms-swift", "0.18")
    overrides = parsed.override(file.overrides)
    for field in parsed.values.keys() & FIELDS.keys():
        reading.set(field, parsed.values[field], parsed.places[field])
    model = _add_model(parsed, file)
    _set_defaults(parsed)
    _set_precision(parsed, model)
    _set_schedule(reading)
    _set_job_settings(parsed)
    _follow_the_model(parsed)
    _drop_fields_of_other_releases(parsed, file)
    own = {name: value for name in table.OWN if (value := parsed[name]) is not ...}
    locations = {name: place.location for name, place in parsed.places.items()}
    reading.views["swift"] = TrainerSettings(own, locations)
    _add_extra_kwargs(parsed, file)
    reading.override(overrides)
    return reading


def _derive(reading: Reading, field: str, value: Any) -> None:
    """Set a value that the user did not write. With `...`, it is not known."""
    if value is ...:
        reading.values.pop(field, None)
        reading.leave_open([field])
    elif field not in reading.spoiled:
        reading.set(field, value, Place(None, f"ms-swift sets {as_override(field, value)}", True))


def _add_model(parsed: Parsed, file: File) -> Reading | None:
    reading = parsed.reading
    model = find_architecture(reading, file, _in_modelscope_cache(file, parsed["model"]))
    if model is None:
        reading.leave_open([*ARCHITECTURE, _BALANCING])
    reading.fill_from(model)
    if isinstance(teacher := parsed["teacher_model"], str):
        reading.notes.append(f"the teacher, {teacher}, went unchecked")
    return model


def _in_modelscope_cache(file: File, name: Any) -> Any:
    """The folder to which ms-swift has downloaded the model, or else the name as it is."""
    if not isinstance(name, str) or file.find(name, "config.json"):
        return name
    cache = file.variable("MODELSCOPE_CACHE") or "~/.cache/modelscope/hub"
    folders = (f"{cache}/models/{spelling}" for spelling in (name, name.replace(".", "___")))
    return next((folder for folder in folders if file.find(folder, "config.json")), name)


def _set_defaults(parsed: Parsed) -> None:
    """They replace what the model says, such as its MTP layers and its auxiliary loss."""
    reading = parsed.reading
    for field in table.FIELD_DEFAULTS:
        if field not in parsed.values and (field != _BALANCING or parsed[field] is ...):
            _derive(reading, field, parsed[field])
    for field in parsed.unknown & FIELDS.keys() - parsed.values.keys():
        _derive(reading, field, ...)
    for field in reading.open.keys() & _TO_BUILD_WITH:
        reading.open[field] = table.FIELD_DEFAULTS[field]
    for field in _ALWAYS:
        _derive(reading, field, True)
    if parsed["bridge_backend"] != "megatron-bridge":  # mcore-bridge has modules of its own
        _derive(reading, "custom_layer_spec", True)
    values = reading.values
    for field in ("recompute_granularity", "moe_router_dtype"):
        if values.get(field) == "none":
            values[field] = None
    if values.get("attention_backend") in ("flash_2", "flash_3", "flash_4"):
        values["attention_backend"] = "flash"
    if values.get("calculate_per_token_loss", ...) is None:
        kind = (parsed["task_type"], parsed["rlhf_type"])
        per_token = ... if ... in kind else kind == ("causal_lm", None)
        _derive(reading, "calculate_per_token_loss", per_token)
    if parsed["mtp_shared_weights"] is True and values.get("mtp_num_layers"):
        values["mtp_num_layers"] = 1
    if parsed["router_replay_mode"] in ("R2", "R3"):
        _derive(reading, "moe_enable_routing_replay", True)


def _set_precision(parsed: Parsed, model: Reading | None) -> None:
    """Each of bf16 and fp16 that is not given follows torch_dtype, and that follows the model."""
    reading = parsed.reading
    dtype = parsed["torch_dtype"] or (model.values.get("params_dtype", ...) if model else ...)
    if dtype not in (*_DTYPES, ...):
        message = f"torch_dtype must be one of {', '.join(_DTYPES)}, not {show(dtype)}"
        place = parsed.places.get("torch_dtype", Place(None))
        reading.report(rules.BAD_VALUE, message, place.location, ["torch_dtype"])
        dtype = ...
    for flag, dtypes in (("bf16", _DTYPES[:1]), ("fp16", _DTYPES[1:])):
        if parsed[flag] is None:
            _derive(reading, flag, ... if dtype is ... else dtype in dtypes)
    bf16, fp16 = (reading.values.get(flag, ...) for flag in ("bf16", "fp16"))
    dtype = "float16" if fp16 is True else "bfloat16" if bf16 is True else dtype
    for field in PRECISION - {"bf16", "fp16"}:
        _derive(reading, field, dtype)
    if parsed["apply_query_key_layer_scaling"] is None:
        _derive(reading, "apply_query_key_layer_scaling", fp16 if type(fp16) is bool else ...)


def _set_schedule(reading: Reading) -> None:
    values = reading.values
    layout, stages = values.get("pipeline_model_parallel_layout", ...), values.get(PP)
    if layout is not None:
        chunks: Any = ...
        if isinstance(layout, str) and type(stages) is int and stages > 0:
            with contextlib.suppress(LayoutError):
                chunks = len(parse_layout(layout).stages) // stages or None
        _derive(reading, VPP, chunks)
    if values.get(VPP) == 1:
        values[VPP] = None
    if VPP not in values or values[VPP] is None:
        _derive(reading, "overlap_p2p_comm", False if VPP in values else ...)
    overlap = values.get("overlap_p2p_comm", ...)
    if overlap is True or values.get("batch_p2p_comm", ...) is None:
        _derive(reading, "batch_p2p_comm", ... if overlap is ... else not overlap)
    if values.get("sequence_parallel") is True and values.get(TP, ...) in (1, ...):
        _derive(reading, "sequence_parallel", False if TP in values else ...)


def _set_job_settings(parsed: Parsed) -> None:
    reading, values = parsed.reading, parsed.reading.values
    key = "packing_length" if "packing_length" in parsed.places else "max_length"
    if key in parsed.values:
        reading.set("seq_length", parsed[key], parsed.places[key])
    elif "seq_length" not in values:  # the longest that the model takes
        reading.leave_open(["seq_length"])

    tuner = parsed["tuner_type"]
    frozen = ("freeze_llm", "freeze_parameters", "freeze_parameters_regex")
    if tuner in ("lora", "lora_llm") or parsed.places.keys() & {"adapters", "mcore_adapter"}:
        tuner = "lora"
    elif tuner == "full" and any(map(parsed.values.get, (*frozen, "freeze_parameters_ratio"))):
        tuner = "freeze"
    _derive(reading, "finetuning_type", tuner if tuner in ("full", "lora", "freeze") else ...)
    if tuner in ("full", "freeze"):
        values.pop("lora_rank", None)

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
    in_fp32 = (parsed["accumulate_allreduce_grads_in_fp32"], values.get("main_grads_dtype", ...))
    in_bf16 = in_fp32 == (False, "bf16") and values.get("fp16") is not True
    _derive(reading, "grad_reduce_in_bf16", ... if ... in in_fp32 else in_bf16)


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
    for field in {"expert_model_parallel_size", "expert_tensor_parallel_size"}:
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
        if field in table.FIELD_DEFAULTS and minor not in FIELDS[field].span:
            del reading.values[field]
            if value != table.FIELD_DEFAULTS[field]:
                message = f"Megatron {FIELDS[field].span.absence(field, minor)}"
                hint = "If the job runs on another release, name it with --megatron."
                location = parsed.places[field].location
                reading.report(rules.NO_EFFECT, message, location, [field], hint)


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
