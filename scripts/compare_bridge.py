"""Compare the reader of Bridge's launches with Bridge's own programs, on seeded command lines.

Each program runs until it would start training. Its config is then also checked as a live object.
"""

import argparse
import os
import random
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

from moeconf.checking import Checked, check
from moeconf.config.catalog import ARCHITECTURE
from moeconf.syntax.loader import Loader
from moeconf.trainers.common.tables import load_table
from scripts import real_hydra
from scripts.trainer_tables.parsers import write_recording

_ETP = "expert_tensor_parallel_size"
_RECIPES = (
    "qwen3_30b_a3b_pretrain_config",
    "qwen3_30b_a3b_sft_config",
    "gpt_oss_20b_peft_config",
    "llama3_8b_pretrain_config",
    "moonlight_16b_pretrain_config",
)
_SELECTORS = (
    "-m qwen -mr qwen3_30b_a3b -g h100 -ng 16",
    "-m qwen -mr qwen3_30b_a3b -g gb200 -ng 32 -c fp8_cs",
    "-m llama -mr llama3_8b -g h100 -ng 8 -c fp8_cs",
    "-m gpt_oss -mr gpt_oss_120b -g b200 -ng 64",
)
_OF_ALL = (
    *("-tp 1", "-tp 2", "-pp 2", "-cp 2", "-vp 2", "-ep 4", "-gb 64", "-mb 2", "-sl 2048"),
    "--expert_tensor_parallel_size=2",
    "--deterministic",
    "model.tensor_model_parallel_size=4",
    "model.expert_model_parallel_size=2",
    "model.sequence_parallel=false",
    "model.seq_length=1024",
    "train.micro_batch_size=4",
    "ddp.overlap_param_gather=false",
    "model.recompute_granularity=selective",
)
_OF_RUN_RECIPE: tuple[str, ...] = (
    "dataset.seq_length=512",
    "mixed_precision=bf16_with_mxfp8_mixed",
)
_OF_RUN_SCRIPT = (
    *("--recompute_num_layers 2", "--recompute_modules mlp,layernorm", "-vp None"),
    *("--use_megatron_fsdp true", "--nccl_ub true", "--moe_a2a_overlap true"),
    *("--cuda_graph_impl none", "--activation_offload_layers 2", "--hidden_size 1024"),
    "--num_layers 8 --first_k_dense_replace 1",
)


def random_command(rng: random.Random) -> str:
    if rng.random() < 0.5:
        start = f"scripts/training/run_recipe.py --recipe {rng.choice(_RECIPES)}"
        words = _OF_ALL + _OF_RUN_RECIPE
    else:
        start = f"scripts/performance/run_script.py {rng.choice(_SELECTORS)}"
        words = _OF_ALL + _OF_RUN_SCRIPT
    return " ".join([start, *rng.sample(words, 4)])


def _checked(command: str) -> Checked:
    return check("job.sh", loader=Loader({"job.sh": f"python {command}"}))


def differences(command: str, fields: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Where the values that moeconf has for a command, known or assumed, are not Bridge's."""
    ours = _checked(command).stated
    theirs = dict(fields)
    if theirs.get(_ETP, ...) is None:  # which stands for the tensor-parallel size
        theirs[_ETP] = ours.get(_ETP) and ours.get("tensor_model_parallel_size", 1)
    pairs = {name: (ours[name], theirs[name]) for name in ours.keys() & theirs.keys()}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1] and pair != ([], None)}


def _config_of(command: str, programs: dict[str, Any], folder: str) -> Any:
    program, *words = shlex.split(command)
    module = programs[program]
    if "performance" in program:
        words += ["--save_config_filepath", f"{folder}/config.yaml"]
        return module._prepare_perf_recipe(*module.parse_cli_args().parse_known_args(words))
    with (
        mock.patch.object(module, "run_config") as run_config,
        mock.patch.object(module, "load_forward_step"),
        mock.patch.object(os, "chdir"),
        mock.patch.dict(os.environ),
    ):
        module.main(words)
    return run_config.call_args.kwargs["config"]


def _started(config: Any) -> dict[str, Any]:
    """The fields of a live config, as `moeconf.validate` reads them."""
    from scripts.trainer_tables.bridge_launches import fields_of

    stated = check(config).stated
    return {name: stated[name] for name in fields_of(config) if name in stated}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="a checkout of Megatron Bridge")
    parser.add_argument("--cases", type=int, default=100)
    parser.add_argument("--record", action="store_true", help="keep the answers for the tests")
    arguments = parser.parse_args()
    sys.path.insert(0, str(real_hydra.FOLDER))
    from scripts.trainer_tables import bridge, bridge_launches

    path, absent = arguments.path.resolve(), bridge.ABSENT - {"hydra"}
    bridge.import_bridge(path, absent)
    providers = load_table("moeconf.trainers.bridge").sections["providers"]
    rng, records, wrong = random.Random(0), [], 0
    with (
        bridge.importing_programs(path, absent),
        bridge_launches.without_the_hub(providers),
        tempfile.TemporaryDirectory() as folder,
    ):
        names = ("scripts/training/run_recipe.py", "scripts/performance/run_script.py")
        programs = {name: bridge_launches.load_program(path / name) for name in names}
        for command in [random_command(rng) for _ in range(arguments.cases)]:
            try:
                config = _config_of(command, programs, folder)
            except Exception as error:  # the program refuses some layouts itself
                print(f"{command}\n  stops: {str(error)[:200]}")
                continue
            fields = _started(config)
            if differing := differences(command, fields):
                wrong += 1
                print(f"{command}\n  ours and theirs: {differing}")
            of_the_model = {name for name in ARCHITECTURE if f"--{name}" not in command}
            given = sorted((fields.keys() - of_the_model) & set(_checked(command).given))
            records.append({"command": command, "fields": {name: fields[name] for name in given}})
    print(f"{len(records) - wrong} of {len(records)} launches agree")
    if arguments.record:
        write_recording("bridge.jsonl", records)
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
