"""Compare the planner's estimate of step time with published throughputs.

python -m scripts.compare_throughput [LAYOUTS.jsonl]

Each line of the file has a model, its hardware, layout and TFLOP/s per GPU. The default is
evidence/layouts.jsonl.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from moeconf import Environment, plan, validate
from moeconf.config.subject import Subject
from moeconf.planning.hardware import rates_of
from moeconf.planning.job import SEARCHED
from moeconf.planning.layouts import FULL, Layout, Recompute, Sizes, balanced_depths, split_into
from moeconf.planning.step_time import StepTime
from scripts.evidence import EVIDENCE, rows_of

CONFIGS = Path(__file__).parents[1] / "configs"
LAYOUTS = EVIDENCE / "layouts.jsonl"
MODELS = {
    "DeepSeek-V3": ("deepseek-v3", {}),
    "Qwen3-235B-A22B": ("qwen3-235b-a22b", {}),
    "Qwen3-30B-A3B": ("qwen3-30b-a3b", {}),
    "Mixtral-8x22B": (
        "mixtral-8x7b",
        {
            "num_layers": 56,
            "hidden_size": 6144,
            "num_attention_heads": 48,
            "ffn_hidden_size": 16384,
            "moe_ffn_hidden_size": 16384,
        },
    ),
}
SETTINGS: dict[str, dict[str, Any]] = {
    "FP8-blockwise": {"fp8": "e4m3", "fp8_recipe": "blockwise", "fp8_param": True},
    "MXFP8": {"fp8": "e4m3", "fp8_recipe": "mxfp8", "fp8_param": True},
    "DeepEP": {"moe_token_dispatcher_type": "flex", "moe_flex_dispatcher_backend": "deepep"},
    "HybridEP": {"moe_token_dispatcher_type": "flex", "moe_flex_dispatcher_backend": "hybridep"},
    "overlap": {"overlap_moe_expert_parallel_comm": True},
    "CUDA graphs": {"cuda_graph_impl": "transformer_engine", "cuda_graph_modules": ["attn"]},
    "bf16 moments": {
        "use_precision_aware_optimizer": True,
        "exp_avg_dtype": "bf16",
        "exp_avg_sq_dtype": "bf16",
    },
    "FSDP": {"use_megatron_fsdp": True, "data_parallel_sharding_strategy": "optim_grads_params"},
}
"""By the words that a row's precision, dispatcher or notes have."""
LAUNCHED_WITH = {
    ("DeepSeek-V3", "H100", 4096, "FP8-blockwise"): "overlap, bf16 moments",
    ("Qwen3-235B-A22B", "GB200", 4096, "BF16"): "CUDA graphs",
    ("Qwen3-235B-A22B", "GB200", 4096, "MXFP8"): "overlap, CUDA graphs",
    ("Qwen3-235B-A22B", "GB300", 4096, "MXFP8"): "overlap, CUDA graphs",
}
"""What these runs' scripts in yanring/Megatron-MoE-ModelZoo at e865051 add to the tables."""
TUNED = {"moe_permute_fusion": True, "overlap_grad_reduce": True, "use_distributed_optimizer": True}
USUAL_LENGTH = 4096


def job_of(row: dict[str, Any]) -> dict[str, Any]:
    """The row's job, without its layout."""
    name, edit = MODELS[row["model"]]
    values = yaml.safe_load((CONFIGS / f"{name}.yaml").read_text())
    values = {key: value for key, value in values.items() if key not in SEARCHED} | edit | TUNED
    length = row["seq_len"] or USUAL_LENGTH
    launched = LAUNCHED_WITH.get((row["model"], row["gpu"], length, row["precision"]))
    words = f"{row['precision']} {row['dispatcher']} {row['notes']} {launched}"
    for word, settings in SETTINGS.items():
        if word in words:
            values |= settings
    return values | {"seq_length": length, "global_batch_size": row["gbs"]}


def estimated(row: dict[str, Any]) -> tuple[float, float]:
    """The seconds of a step under the row's layout, and the TFLOP/s of a GPU."""
    env = Environment(row["gpus"], row["gpu"])
    c, rates = Subject.resolved(validate(job_of(row)).values, env), rates_of(env)
    assert rates is not None
    time = StepTime(c, rates, row["gpus"])
    sizes = Sizes(row["tp"], row["cp"], row["pp"], row["ep"], row["etp"] or 1)
    depths = balanced_depths(c.num_layers, sizes.pp, time.tail)
    split = split_into(depths, row["vpp"], c.mtp_num_layers or 0)
    modules = row["recompute"]
    recompute = FULL if modules == "full" else Recompute("selective", tuple(modules))
    seconds = time.seconds(Layout(sizes, split, row["mbs"], recompute))
    return seconds, time.flops() / seconds / row["gpus"] / 1e12


def cells_of(row: dict[str, Any]) -> list[str]:
    """A line of the table, less its last column, which needs a search."""
    published, (_, tflops) = row["tflops_per_gpu"], estimated(row)
    return [
        row["model"],
        f"{row['gpus']} {row['gpu']}",
        str(row["seq_len"] or USUAL_LENGTH),
        row["precision"],
        ", ".join(str(row[key]) for key in ("tp", "cp", "pp", "vpp", "ep")),
        row["kind"],
        f"{published:.0f}",
        f"{tflops:.0f}",
        f"{tflops / published - 1:+z.0%}",
    ]


def behind_our_first(row: dict[str, Any]) -> str:
    if row["kind"] != "best":
        return ""
    found = plan(job_of(row), Environment(row["gpus"], row["gpu"]), top=1)["layouts"]
    return f"{1 - found[0]['step_seconds'] / estimated(row)[0]:+z.0%}" if found else "none fits"


def lines(rows: list[dict[str, Any]]) -> Iterator[str]:
    heads = "Model|GPUs|Tokens|Precision|TP, CP, PP, VPP, EP|Kind|Published|Estimate|Error"
    yield f"| {heads.replace('|', ' | ')} | Slower than our first |"
    yield "|---|---|--:|---|---|---|--:|--:|--:|--:|"
    for row in rows:
        yield f"| {' | '.join(cells_of(row))} | {behind_our_first(row)} |"


def comparable_rows(path: Path = LAYOUTS) -> list[dict[str, Any]]:
    rows = rows_of(path)
    return [row for row in rows if row["recompute"] is not None and row["model"] in MODELS]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", type=Path, nargs="?", default=LAYOUTS)
    for line in lines(comparable_rows(parser.parse_args().layouts)):
        print(line, flush=True)
