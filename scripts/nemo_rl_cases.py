"""Seeded chains of NeMo-RL configs, with overrides for the command line.

Whoever changes these must record NeMo-RL's answers again, with scripts/compare_nemo_rl.py.
"""

import copy
import json
import random
from typing import Any, NamedTuple


class Case(NamedTuple):
    files: dict[str, dict[str, Any]]
    """The job's config is recipe.yaml."""
    overrides: list[str]


_CFG = "policy.megatron_cfg"
_DDP = f"{_CFG}.distributed_data_parallel_config"

_IN_THE_BASE: dict[str, list[Any]] = {
    "sizes.ranks": [2, 4],
    "sizes.batch": [16, 48],
    "sizes.stages": [2, 1],
    "cluster.num_nodes": [8],
    "cluster.gpus_per_node": [8],
    "policy.model_name": ["someone/model"],
    "policy.precision": ["bfloat16"],
    "policy.train_global_batch_size": [
        64,
        "${sizes.batch}",
        "${mul:${sizes.batch},${sizes.ranks}}",
        "${add:${sizes.batch},16}",
        "${max:${sizes.batch},32}",
    ],
    "policy.train_micro_batch_size": [1],
    "policy.max_total_sequence_length": [1024],
    "policy.make_sequence_length_divisible_by": [64],
    "policy.generation.backend": ["vllm"],
    "policy.sequence_packing.enabled": [True, True, False],
    f"{_CFG}.enabled": [True],
    f"{_CFG}.tensor_model_parallel_size": [1, 2, "${sizes.ranks}"],
    f"{_CFG}.pipeline_model_parallel_size": [1, "${oc.select:sizes.stages,4}"],
    f"{_CFG}.context_parallel_size": [1, 2],
    f"{_CFG}.expert_model_parallel_size": [1, 8, "${.tensor_model_parallel_size}"],
    f"{_CFG}.expert_tensor_parallel_size": [1, 2],
    f"{_CFG}.num_layers_in_first_pipeline_stage": [None, 3],
    f"{_CFG}.num_layers_in_last_pipeline_stage": [None, 5],
    f"{_CFG}.sequence_parallel": [False, True],
    f"{_CFG}.pipeline_dtype": ["${..precision}", "float32"],
    f"{_CFG}.moe_router_dtype": ["fp32", "fp64"],
    f"{_CFG}.moe_router_load_balancing_type": ["none", "aux_loss"],
    f"{_CFG}.moe_router_bias_update_rate": [0.0, 0.001, "${div:1,500}"],
    f"{_CFG}.moe_enable_deepep": [False],
    f"{_CFG}.moe_token_dispatcher_type": ["alltoall", "allgather", "flex"],
    f"{_CFG}.moe_shared_expert_overlap": [False, True],
    f"{_CFG}.moe_permute_fusion": [False, True],
    f"{_CFG}.apply_rope_fusion": [False, True],
    f"{_CFG}.bias_activation_fusion": [False, True],
    f"{_CFG}.gradient_accumulation_fusion": [False, True],
    f"{_CFG}.use_fused_weighted_squared_relu": [False],
    f"{_CFG}.activation_checkpointing": [False, True],
    f"{_CFG}.scheduler.lr_decay_style": ["constant"],
    f"{_CFG}.optimizer.optimizer": ["adam", "sgd"],
    f"{_CFG}.optimizer.bf16": [True],
    f"{_CFG}.optimizer.fp16": [False],
    f"{_CFG}.optimizer.use_distributed_optimizer": [True, False],
    f"{_CFG}.optimizer.use_precision_aware_optimizer": [False, True],
    f"{_CFG}.optimizer.optimizer_cpu_offload": [False, True],
    f"{_CFG}.optimizer.optimizer_offload_fraction": [1.0, 0.5],
    f"{_DDP}.grad_reduce_in_fp32": [False, True],
    f"{_DDP}.overlap_grad_reduce": [False, True],
    f"{_DDP}.overlap_param_gather": [False, True],
    f"{_DDP}.data_parallel_sharding_strategy": ["no_shard"],
}
"""The values that each key may take. The base config has the first."""
_FURTHER: dict[str, list[Any]] = {
    "policy.router_replay.enabled": [False, True],
    f"{_CFG}.recompute_granularity": ["full", "selective"],
    f"{_CFG}.recompute_modules": [None, ["moe_act"], ["mlp", "layernorm"]],
    f"{_CFG}.moe_grouped_gemm": [False, True],
    f"{_CFG}.moe_hybridep_num_sms": [24],
    f"{_CFG}.mtp_num_layers": [0, 1],
    f"{_CFG}.attention_backend": [None, "flash"],
    f"{_CFG}.cuda_graph_impl": ["none", "local"],
    f"{_CFG}.layernorm_epsilon": [0.001],
    f"{_CFG}.optimizer.exp_avg_dtype": ["torch.bfloat16", "float32"],
    f"{_CFG}.fp8_cfg": [
        {"enabled": False},
        {"enabled": True, "fp8": "e4m3", "fp8_recipe": "blockwise", "fp8_param": False},
    ],
    f"{_CFG}.model_overrides.layernorm_epsilon": [0.01],
    f"{_CFG}.model_overrides.moe_z_loss_coeff": [0.01],
}
_VALUES = _IN_THE_BASE | _FURTHER
_VARYING = [key for key, values in _VALUES.items() if len(values) > 1 or key in _FURTHER]
_PARENTS = [
    "parents/first.yaml",
    ["parents/first.yaml"],
    ["parents/first.yaml", "parents/second.yaml"],
    ["parents/second.yaml", "parents/first.yaml"],
    ["parents/first.yaml", "base.yaml"],
]


def random_case(rng: random.Random) -> Case:
    base = _nested({key: values[0] for key, values in _IN_THE_BASE.items()})
    files = {
        "base.yaml": base,
        "parents/first.yaml": {"defaults": "../base.yaml"} | _random_layer(rng),
        "parents/second.yaml": _random_layer(rng),
        "recipe.yaml": {"defaults": rng.choice(_PARENTS)} | _random_layer(rng),
    }
    overrides = [_random_override(rng) for _ in range(rng.randint(0, 2))]
    return Case(files, overrides)


def _random_layer(rng: random.Random) -> dict[str, Any]:
    values = {key: rng.choice(_VALUES[key]) for key in rng.sample(_VARYING, 6)}
    if rng.random() < 0.1:
        values[rng.choice(list(_IN_THE_BASE))] = "???"
    if rng.random() < 0.3:  # what is left out here is gone, unless the marker is false
        values |= {"sizes._override_": rng.random() < 0.8, "sizes.ranks": 8, "sizes.batch": 24}
    if rng.random() < 0.03:
        values[f"{_CFG}.model_overrides.moe_grouped_gemm"] = True
    if rng.random() < 0.1:  # below the top level, the marker replaces nothing
        values[f"{_CFG}._override_"] = True
    return _nested(values)


def _random_override(rng: random.Random) -> str:
    key = rng.choice(_VARYING)
    usual = "" if key in _IN_THE_BASE else "+"
    sign = rng.choices([usual, "++", "", "+", "~"], weights=[12, 5, 1, 1, 1])[0]
    return f"~{key}" if sign == "~" else f"{sign}{key}={_word(rng.choice(_VALUES[key]))}"


def _word(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_word(entry)}" for key, entry in value.items()) + "}"
    if isinstance(value, str) and value.isidentifier():
        return value
    return json.dumps(value)


def _nested(values: dict[str, Any]) -> dict[str, Any]:
    root: dict[str, Any] = {}
    for key, value in values.items():
        *sections, name = key.split(".")
        mapping = root
        for section in sections:
            mapping = mapping.setdefault(section, {})
        mapping[name] = copy.deepcopy(value)
    return root
