"""The fields that the options of Bridge's programs set."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from moeconf.rules.edits import CP, EP, PP, TP
from moeconf.trainers.bridge import tables
from moeconf.trainers.bridge.options import Given
from moeconf.trainers.bridge.paths import field_at

_OF_BENCHMARKS = (
    *(TP, PP, CP, EP),
    "virtual_pipeline_model_parallel_size",
    "expert_tensor_parallel_size",
    "global_batch_size",
    "micro_batch_size",
    "seq_length",
    "cuda_graph_impl",
    "hidden_size",
    "num_layers",
    "num_moe_experts",
    "pipeline_model_parallel_layout",
    "recompute_modules",
    "recompute_num_layers",
)
"""The options of the performance scripts that are named like the field that they set."""
_OF_SWITCHES: dict[str, dict[str, Any]] = {
    "deterministic": {
        "deterministic_mode": True,
        "cross_entropy_loss_fusion": False,
        "tp_comm_overlap": False,
    },
    "nccl_ub": {"ddp_average_in_collective": False},
    "use_megatron_fsdp": {
        "use_megatron_fsdp": True,
        "data_parallel_sharding_strategy": "optim_grads_params",
        "ddp_average_in_collective": False,
        "gradient_accumulation_fusion": True,
    },
    "moe_a2a_overlap": {
        "overlap_moe_expert_parallel_comm": True,
        "delay_wgrad_compute": True,
        "moe_shared_expert_overlap": False,
    },
}
_BACKEND = "moe_flex_dispatcher_backend"
_UNCERTAIN = ("cuda_graph_scope", "use_tokendrop", _BACKEND)
_WITH_SIDE_EFFECTS = (
    *_OF_SWITCHES,
    TP,
    "cuda_graph_impl",
    "activation_offload_layers",
    "recompute_num_layers",
    "recompute_modules",
    *_UNCERTAIN,
)
"""Of two that set one field, the later wins."""
HEEDED = frozenset([*_OF_BENCHMARKS, *_WITH_SIDE_EFFECTS, "first_k_dense_replace"])
"""The options that bear on a field."""


class Effect(NamedTuple):
    value: Any
    option: Given
    is_direct: bool = False
    """The option's value is the field's, so a fix can go there."""
    is_certain: bool = True
    """Otherwise it depends on the model, the GPU or the recipe."""


def of_options(options: Mapping[str, Given], of_benchmark: bool) -> dict[str, Effect]:
    """`of_benchmark` is for run_script.py, which heeds more options than the other programs."""
    effects = {}
    for dest, given in options.items():
        if field := _field_of(dest, of_benchmark):
            value = given.value
            if field == "recompute_modules" and given.is_known:
                value = given.text.split(",")
            effects[field] = Effect(value, given, is_direct=True)
    for dest in _WITH_SIDE_EFFECTS:
        option = options.get(dest)
        if option and (of_benchmark or dest in ("deterministic", "nccl_ub", _BACKEND)):
            is_certain = option.is_known and dest not in _UNCERTAIN
            for field, value in _side_effects(dest, option).items():
                effects[field] = Effect(value, option, is_certain=is_certain)
    return effects


def _field_of(dest: str, of_benchmark: bool) -> str | None:
    if of_benchmark:
        return dest if dest in _OF_BENCHMARKS else None
    path = tables.PATH_OF_OPTION.get(dest)
    return "seq_length" if path == "dataset.seq_length" else field_at(path)


def _side_effects(dest: str, option: Given) -> dict[str, Any]:
    value = option.value
    if dest in _OF_SWITCHES:
        return _OF_SWITCHES[dest] if value else {}
    match dest:
        case "tensor_model_parallel_size":
            return {"sequence_parallel": value != 1}
        case "cuda_graph_impl":
            return {"use_te_rng_tracker": value != "none"}
        case "cuda_graph_scope" if value == "full_iteration":
            return {"cuda_graph_impl": value, "cuda_graph_modules": [], "cuda_graph_scope": None}
        case "cuda_graph_scope":
            return {"cuda_graph_modules": option.text.split(","), "cuda_graph_scope": None}
        case "activation_offload_layers" if value != 0:
            offloading = {"cpu_offloading": True, "cpu_offloading_weights": False}
            return offloading | {"cpu_offloading_num_layers": value}
        case "recompute_num_layers":
            return {"recompute_granularity": "full", "recompute_method": "block"}
        case "recompute_modules":
            return {"recompute_granularity": "selective"}
        case "use_tokendrop":
            return {
                "moe_expert_capacity_factor": 1.0 if value else None,
                "moe_pad_expert_input_to_capacity": value,
                "moe_router_force_load_balancing": not value,
            }
        case "moe_flex_dispatcher_backend" if value is None:
            return {"moe_token_dispatcher_type": "alltoall"}
        case "moe_flex_dispatcher_backend":
            flex = {"moe_token_dispatcher_type": "flex", "moe_shared_expert_overlap": False}
            return flex | {_BACKEND: value}
    return {}
