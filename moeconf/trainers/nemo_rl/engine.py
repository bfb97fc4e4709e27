"""The vLLM or SGLang that NeMo-RL starts. Its other back ends have no record."""

import contextlib
from typing import Any, Literal

from moeconf.config.declare import PositiveFraction, PositiveInt
from moeconf.config.subject import Unknown
from moeconf.model.rollout import SCOPE, Precision, Rollout
from moeconf.trainers.common.keys import Keys
from moeconf.trainers.nemo_rl.cluster import gpus_of_generation
from moeconf.trainers.nemo_rl.view import GENERATION, SGLANG, VLLM, NemoView

_VLLM_KEYS = {
    "tp": f"{VLLM}.tensor_parallel_size",
    "pp": f"{VLLM}.pipeline_parallel_size",
    "ep": f"{VLLM}.expert_parallel_size",
    "dp": f"{VLLM}.expert_parallel_size",
    "precision": f"{VLLM}.precision",
    "share": f"{VLLM}.gpu_memory_utilization",
    "model_length": f"{VLLM}.max_model_len",
}
_SGLANG_KEYS = {
    "tp": f"{SGLANG}.tp_size",
    "pp": f"{SGLANG}.pp_size",
    "ep": f"{SGLANG}.ep_size",
    "dp": f"{SGLANG}.dp_size",
    "share": f"{SGLANG}.mem_fraction_static",
    "model_length": f"{SGLANG}.context_length",
}


def read_engine(keys: Keys) -> None:
    """Give the rules on the engine's layout their record, if its settings can be read."""
    with contextlib.suppress(Unknown):
        if engine := engine_of(keys):
            keys.reading.views[SCOPE] = engine


def engine_of(keys: Keys) -> Rollout | None:
    nemo: NemoView = keys.reading.views[NemoView.scope]
    if nemo.backend == "vllm":
        engine = _vllm(keys, nemo)
    elif nemo.backend == "sglang":
        engine = _sglang(keys, nemo)
    else:
        return None
    limit, longest = nemo.longest_sample()
    names = {**engine.keys, "longest_sample": nemo.key(limit)}
    return engine._replace(
        gpus=None if engine.colocated else gpus_of_generation(keys),
        share=_get(keys, names["share"], PositiveFraction | None),
        model_length=_get(keys, names["model_length"], PositiveInt | None),
        longest_sample=longest,
        keys=names,
        locations={name: keys.place_of(key).location for name, key in names.items()},
    )


def _vllm(keys: Keys, nemo: NemoView) -> Rollout:
    return Rollout(
        "vllm",
        nemo.colocated,
        tp=nemo.vllm_tp,
        pp=nemo.vllm_pp,
        ep=nemo.vllm_ep,
        dp=max(1, nemo.vllm_ep // nemo.vllm_tp),
        precision=_precision_of_vllm(keys, nemo),
        cache_precision=_cache_precision(nemo.kv_cache_dtype),
        sleep="weights to host",
        keys=_VLLM_KEYS,
    )


def _precision_of_vllm(keys: Keys, nemo: NemoView) -> Precision:
    """NeMo-RL sends bf16 weights, whatever the checkpoint holds, unless it is told to quantize."""
    if keys.is_on(f"{GENERATION}.real_quant"):
        return "fp4"
    if nemo.vllm_precision != "fp8":
        return "model"
    return "plain fp8" if keys.is_on(f"{VLLM}.is_mx") else "fp8"


def _sglang(keys: Keys, nemo: NemoView) -> Rollout:
    sizes = {name: _get(keys, _SGLANG_KEYS[name], PositiveInt, 1) for name in ("pp", "ep", "dp")}
    server = f"{SGLANG}.sglang_server_config"
    engine = Rollout(
        "sglang",
        nemo.colocated,
        tp=_get(keys, _SGLANG_KEYS["tp"], PositiveInt, ...),
        pp=sizes["pp"],
        ep=sizes["ep"],
        dp=sizes["dp"] if keys.is_on(f"{SGLANG}.enable_dp_attention") else 1,
        precision=keys.reading.stored_precision,
        cache_precision=_cache_precision(_get(keys, f"{SGLANG}.kv_cache_dtype", str | None)),
        leaves_gpus_idle=True,
        keys=_SGLANG_KEYS,
    )
    if not _get(keys, f"{server}.needs_offload", bool, ...):
        return engine._replace(sleep="never")
    if _get(keys, f"{server}.cpu_weight_backup", bool, ...):
        return engine._replace(sleep="weights to host")
    return engine


def _cache_precision(dtype: str | None) -> Literal["model", "fp8"]:
    return "fp8" if dtype and dtype.startswith("fp8") else "model"


def _get(keys: Keys, key: str, kind: Any, default: Any = None) -> Any:
    return keys.get(key, kind, default, quiet=True)
