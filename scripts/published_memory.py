"""Compare the memory estimate with figures and layouts that others have published.

    python -m scripts.published_memory

The sources give only part of each job. The rest is taken from the recipes that they name.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

import moeconf
from moeconf.model.memory import GIB
from scripts.evidence import EVIDENCE, rows_of

GB = 10**9
TUNED = {
    "bias_activation_fusion": True,
    "gradient_accumulation_fusion": True,
    "moe_permute_fusion": True,
    "cross_entropy_loss_fusion": True,
    "cross_entropy_fusion_impl": "te",
    "deallocate_pipeline_outputs": True,
    "use_distributed_optimizer": True,
}
"""What all of these sources' recipes switch on."""
_LAYOUT_WORDS = ("parallel", "pipeline_split", "recompute", "batch_size")


def model(name: str, **changes: Any) -> dict[str, Any]:
    path = Path(__file__).parents[1] / "configs" / f"{name}.yaml"
    values = yaml.safe_load(path.read_text(encoding="utf-8"))
    kept = {key: v for key, v in values.items() if not any(word in key for word in _LAYOUT_WORDS)}
    return kept | TUNED | {"pipeline_dtype": "bfloat16", "micro_batch_size": 1} | changes


def split(tp: int = 1, pp: int = 1, ep: int = 1, cp: int = 1) -> dict[str, Any]:
    return {
        "tensor_model_parallel_size": tp,
        "sequence_parallel": tp > 1,
        "context_parallel_size": cp,
        "pipeline_model_parallel_size": pp,
        "expert_model_parallel_size": ep,
        "expert_tensor_parallel_size": 1,
    }


def recompute(modules: list[str] | str) -> dict[str, Any]:
    if modules == "full":
        each = {"recompute_method": "uniform", "recompute_num_layers": 1}
        return {"recompute_granularity": "full", **each}
    return {"recompute_granularity": "selective", "recompute_modules": modules} if modules else {}


def figures() -> Iterator[tuple[str, dict[str, Any], int, str, float]]:
    """A name, the config, the GPUs, the device, and the published peak in bytes."""
    # Megatron Bridge: Apache 2.0, skills/nemo-mbridge-perf-*
    aware = {"use_precision_aware_optimizer": True, "fp8_recipe": "tensorwise"}
    flex = {"moe_token_dispatcher_type": "flex", "moe_flex_dispatcher_backend": "hybridep"}
    qwen = model("qwen3-30b-a3b", seq_length=4096)
    tuned = qwen | split(ep=16) | aware | flex | {"grad_reduce_in_bf16": True}
    yield "Qwen3-30B-A3B, EP 16", tuned, 16, "h100", 62.166 * GIB
    plain = qwen | split(2, 2, 4) | recompute("full") | {"use_precision_aware_optimizer": False}
    for percent, size in ((0, 47.2), (25, 43.4), (50, 39.6), (75, 35.6), (100, 32.0)):
        offload = {"optimizer_cpu_offload": True, "optimizer_offload_fraction": percent / 100}
        job = plain | (offload if percent else {})
        yield f"Qwen3-30B-A3B, {percent}% offloaded", job, 16, "h100", size * GB
    narrow = dict.fromkeys(["main_grads_dtype", "exp_avg_dtype", "exp_avg_sq_dtype"], "bf16")
    moonlight = model("deepseek-v2-lite", vocab_size=163840, ffn_hidden_size=11264, seq_length=4096)
    moonlight |= split(2, 1, 8) | aware | narrow
    for modules, size in (([], 36.618), (["mla_up_proj"], 35.902), (["moe_act"], 35.941)):
        name = f"Moonlight-16B, recompute {modules[0] if modules else 'none'}"
        yield name, moonlight | recompute(modules), 8, "h100", size * GB
    # MooreThreads/SimuMax: docs/b200
    padded = {"moe_expert_capacity_factor": 1.0, "moe_pad_expert_input_to_capacity": True}
    short = model("deepseek-v3", num_layers=4, moe_layer_freq=[0, 1, 1, 1], mtp_num_layers=None)
    for pp, ep, size in ((1, 8, 104.3), (2, 4, 114.0)):
        name = f"DeepSeek-V3, 4 layers, PP {pp} EP {ep}"
        yield name, short | padded | split(1, pp, ep), 8, "b200", size * GIB


MODELS = {
    "DeepSeek-V3": model("deepseek-v3"),
    "Qwen3-235B-A22B": model("qwen3-235b-a22b"),
    "Qwen3-30B-A3B": model("qwen3-30b-a3b"),
    "Qwen3-Next-80B-A3B": model("qwen3-30b-a3b", num_attention_heads=16, num_query_groups=2)
    | {"kv_channels": 256, "attention_output_gate": True, "num_moe_experts": 512}
    | {"moe_ffn_hidden_size": 512, "moe_router_topk": 10, "linear_attention_freq": 4}
    | {"moe_shared_expert_intermediate_size": 512, "experimental_attention_variant": "gdn"},
    "Mixtral-8x22B": model("mixtral-8x7b", num_layers=56, hidden_size=6144, num_attention_heads=48)
    | {"ffn_hidden_size": 16384, "moe_ffn_hidden_size": 16384},
}
NARROW_STATE = {
    "use_precision_aware_optimizer": True,
    "exp_avg_dtype": "bf16",
    "exp_avg_sq_dtype": "bf16",
}
"""Assumed for the FP8 layouts."""


def layout(row: dict[str, Any]) -> dict[str, Any]:
    job = MODELS[row["model"]] | split(row["tp"], row["pp"], row["ep"], row["cp"])
    job |= recompute(row["recompute"]) | {"seq_length": row["seq_len"] or 4096}
    job |= {"micro_batch_size": row["mbs"], "global_batch_size": row["gbs"]}
    if (chunks := row["pp"] * (row["vpp"] or 1)) > 1:
        # As evenly as they go, where the embedding, an MTP layer and the loss each count as one.
        letters = "E" + "t" * job["num_layers"] + "m" * (job.get("mtp_num_layers") or 0) + "L"
        cuts = [round(len(letters) * chunk / chunks) for chunk in range(chunks + 1)]
        stages = (letters[start:end] for start, end in itertools.pairwise(cuts))
        job["pipeline_model_parallel_layout"] = "|".join(stages)
    if row["dispatcher"] != "alltoall":
        job |= {"moe_token_dispatcher_type": "flex"}
    if row["precision"] != "BF16":
        recipe = "mxfp8" if row["precision"] == "MXFP8" else "blockwise"
        job |= {"fp8": "e4m3", "fp8_recipe": recipe, "fp8_param": True} | NARROW_STATE
    notes = row["notes"] or ""
    if "FSDP on" in notes:
        job |= {"use_megatron_fsdp": True}
    if "offload of expert_fc1 and moe_act" in notes:
        job["fine_grained_activation_offloading"] = True
        job["offload_modules"] = ["expert_fc1", "moe_act"]
    return job


def memory(job: dict[str, Any], gpus: int, device: str) -> dict[str, Any]:
    found: dict[str, Any] = moeconf.explain(job, env=moeconf.Environment(gpus, device))["memory"]
    return found


def figure_rows() -> Iterator[str]:
    for name, job, gpus, device, published in figures():
        peak = memory(job, gpus, device)["peak"]
        sizes = f"{published / GIB:.1f} | {peak / GIB:.1f}"
        yield f"| {name} | {sizes} | {peak / published - 1:+.1%} |"


def layouts() -> Iterator[tuple[str, dict[str, Any]]]:
    """Each published layout that states its recomputation, and its memory."""
    for row in rows_of(EVIDENCE / "layouts.jsonl"):
        if row["recompute"] is not None:
            sizes = ", ".join(
                f"{key.upper()} {row[key]}" for key in ("tp", "pp", "vpp", "ep", "cp")
            )
            name = f"{row['model']} {row['precision']} on {row['gpus']} {row['gpu']}, {sizes}"
            yield name, memory(layout(row), row["gpus"], row["gpu"])


def main() -> None:
    print("| Run | Published (GiB) | Predicted (GiB) | Error |\n|---|--:|--:|--:|")
    print("\n".join(figure_rows()), end="\n\n")
    for name, found in layouts():
        verdict = "fits" if found["fits"] else "DOES NOT FIT"
        sizes = f"peak {found['peak'] / GIB:.1f}, needs {found['needed'] / GIB:.1f} GiB"
        print(f"{verdict}: {name}: {sizes}")


if __name__ == "__main__":
    main()
