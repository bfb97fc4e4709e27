"""The SGLang engine that slime starts."""

import re

from moeconf.model.rollout import Precision, Rollout
from moeconf.trainers.slime.view import SlimeJob, SlimeView

_KEYS = {
    "tp": "rollout_num_gpus_per_engine",
    "pp": "sglang_pp_size",
    "ep": "sglang_ep_size",
    "dp": "sglang_dp_size",
    "gpus": "rollout_num_gpus",
    "share": "sglang_mem_fraction_static",
    "model_length": "sglang_context_length",
    "longest_sample": "rollout_max_response_len",
}
_QUANTIZATIONS: dict[str, Precision] = {
    "fp4": "fp4",
    "fp8|int8": "plain fp8",
    "int4|w4a|awq|gptq": "int4",
}
"""By what stands in the name of a method, or of a checkpoint."""


def starts_engines(slime: SlimeView) -> bool:
    is_external = slime.rollout_external_engine_addrs is not None
    return slime.generates and not is_external and slime.rollout_num_gpus != 0


def engine_of(job: SlimeJob, for_layout: bool = False) -> Rollout | None:
    """None too where a file gives groups of engines. Raises `Unknown` for a flag that is needed.

    The rules on the layout do without the flags that bear only on memory.
    """
    slime = job.slime
    if not starts_engines(slime) or slime.sglang_config:
        return None
    stages = slime.sglang_pp_size
    tp = max(1, slime.rollout_num_gpus_per_engine // stages)
    engine = Rollout(
        "sglang",
        slime.colocate,
        tp=tp,
        pp=stages,
        # With DeepEP or its like, SGLang deals whole experts to all of its ranks.
        ep=slime.sglang_ep_size if slime.sglang_moe_a2a_backend == "none" else tp,
        dp=slime.sglang_dp_size if slime.sglang_enable_dp_attention else 1,
        gpus=slime.rollout_num_gpus,
        precision=_precision(job),
        precision_is_assumed=job.precision is None,
        model_length=slime.sglang_context_length,
        longest_sample=_longest_sample(slime),
        leaves_gpus_idle=True,
        keys=_KEYS,
        locations={attribute: job.locations.get(key) for attribute, key in _KEYS.items()},
    )
    if for_layout:
        return engine
    if not slime.engine_sleeps:
        engine = engine._replace(sleep="never")
    elif slime.sglang_enable_weights_cpu_backup:
        engine = engine._replace(sleep="weights to host")
    return engine._replace(
        cache_precision="fp8" if slime.sglang_kv_cache_dtype.startswith("fp") else "model",
        share=slime.sglang_mem_fraction_static,
    )


def _precision(job: SlimeJob) -> Precision:
    if job.precision not in (None, "model"):
        return job.precision or "model"
    name = job.slime.sglang_quantization or ""
    if job.precision is None:
        name += (job.checkpoint_name or "").rstrip("/").rpartition("/")[2]
    found = (kind for words, kind in _QUANTIZATIONS.items() if re.search(words, name.lower()))
    return next(found, "model")


def _longest_sample(slime: SlimeView) -> int | None:
    """Without a limit on the prompts, that of the responses alone."""
    both = (slime.rollout_max_prompt_len or 0) + (slime.rollout_max_response_len or 0)
    return slime.rollout_max_context_len or both or None
