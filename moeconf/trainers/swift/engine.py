"""The vLLM engine that ms-swift starts for GRPO and GKD."""

import json
from typing import Any, Literal

from moeconf.config.subject import Unknown
from moeconf.model.rollout import Rollout
from moeconf.trainers.swift.view import SwiftJob

_KEYS = {
    "tp": "vllm_tensor_parallel_size",
    "share": "vllm_gpu_memory_utilization",
    "model_length": "vllm_max_model_len",
    "longest_sample": "max_completion_length",
}
_SLEEP: tuple[Literal["never", "weights to host", "drops weights"], ...] = (
    "never",
    "weights to host",
    "drops weights",
)
"""By `sleep_level`."""


def is_colocated(job: SwiftJob) -> bool:
    return job.ray.is_colocated if job.ray else job.swift.vllm_mode == "colocate"


def model_length(job: SwiftJob) -> int | None:
    """vLLM takes -1 for as much as fits. A server has a length of its own."""
    length = job.swift.vllm_max_model_len
    return length if length and length > 0 and (job.ray or is_colocated(job)) else None


def engine_of(job: SwiftJob, for_layout: bool = False) -> Rollout | None:
    """None for a server, which another command starts. Raises `Unknown` for an option it needs.

    The rules on the layout do without the options that bear only on memory.
    """
    swift = job.swift
    if not swift.generates or not (job.ray or is_colocated(job)):
        return None
    extra, tp = _engine_arguments(swift.vllm_engine_kwargs), swift.vllm_tensor_parallel_size
    quantizes = job.precision == "model" and extra.get("quantization") == "fp8"
    engine = Rollout(
        "vllm",
        is_colocated(job),
        tp=tp,
        ep=tp if extra.get("enable_expert_parallel") else 1,
        gpus=job.ray.rollout_gpus if job.ray else None,
        precision="plain fp8" if quantizes else job.precision,
        cache_precision="fp8" if "fp8" in str(extra.get("kv_cache_dtype")) else "model",
        model_length=model_length(job),
        longest_sample=(swift.max_length or 0) + swift.max_completion_length,
        keys=_KEYS,
        locations={attribute: job.locations.get(key) for attribute, key in _KEYS.items()},
    )
    if for_layout:
        return engine
    return engine._replace(share=swift.vllm_gpu_memory_utilization, sleep=_SLEEP[swift.sleep_level])


def _engine_arguments(text: str | None) -> dict[str, Any]:
    try:
        arguments = json.loads(text or "{}")
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise Unknown("vllm_engine_kwargs")
    return arguments
