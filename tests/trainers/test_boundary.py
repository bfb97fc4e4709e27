"""No file outside moeconf/trainers/ names a trainer's keys."""

import ast
import re
from pathlib import Path

import pytest

import moeconf
from moeconf.flags.stored import stored_tables
from moeconf.readers.huggingface.families import FAMILIES
from moeconf.readers.values import FIELDS
from moeconf.trainers.common.tables import TABLE_FILE, read_releases, read_table

PACKAGE = Path(moeconf.__file__).parent
TRAINERS = sorted(path.parent for path in PACKAGE.glob(f"trainers/*/{TABLE_FILE}"))

SHARED_WORDS = {
    # The keys and model types of transformers' config.json.
    "readers/huggingface/": {
        "first_k_dense_replace",
        "layer_types",
        "model_type",
        "partial_rotary_factor",
        "rope_scaling",
        "torch_dtype",
        *FAMILIES,
    },
    "readers/catalogue/": {"model_type", "quant_method", "quantization_config"},
    "readers/models.py": {"model_type"},
    # What Megatron prints, and a choice of one of its flags.
    "readers/logs/": {"data_parallel_size"},
    "checking/messages.py": {"ep_size", "lr_decay_steps", "lr_warmup_steps"},
    "rules/command_line/checkpoints.py": {"in_memory"},
    # What Megatron saves in a checkpoint.
    "flags/schedule.py": {"lr_decay_steps", "lr_warmup_steps"},
    "rules/resuming/": {"lr_decay_steps", "lr_warmup_steps"},
    # The options of Slurm, DeepSpeed's launcher, accelerate and Ray.
    "syntax/shell/": {"env_vars", "gpus_per_node", "num_gpus", "num_nodes", "num_processes"},
    # An option of moeconf's own.
    "environment.py": {"gpus_per_node"},
    "cli/": {"gpus_per_node"},
    # The name of a package.
    "model/kernel_limits.py": {"flash_attn"},
    "readers/huggingface/stored.py": {"quant_method"},
    # What transformers, vLLM, SGLang, TensorRT-LLM and DeepSpeed call Megatron's fields.
    "config/suggestions.py": {
        "activation_checkpointing",
        "ep_size",
        "expert_parallel_size",
        "first_k_dense_replace",
        "flash_attn",
        "gradient_checkpointing",
        "max_model_len",
        "moe_expert_parallel_size",
        "partial_rotary_factor",
        "per_device_train_batch_size",
        "pipeline_parallel_size",
        "pp_size",
        "rope_scaling",
        "sequence_parallel_size",
        "tensor_parallel_size",
        "top_k",
        "torch_dtype",
        "tp_size",
        "train_batch_size",
    },
    # The arguments of Megatron Bridge's LoRA, which the trainers pass on by name.
    "rules/bugs/adapters.py": {"share_expert_adapters", "target_modules"},
}
"""Where a trainer's key is also someone else's word, by the start of the path that uses it so."""


def words_in(text):
    """Names of several words. A name of one, such as `model`, is anyone's."""
    text = re.sub(r"--[\w-]+", lambda flag: flag[0].replace("-", "_"), text)
    return set(re.findall(r"[a-z][a-z0-9]*(?:_[a-z0-9]+)+", text))


def distinctive_keys(folder):
    tables = [read_table(folder).sections, *read_releases(folder).values()]
    keys = {key for table in tables for rows in table.values() for key in rows}
    flags = stored_tables().values()
    megatrons = {key for table in flags for rows in table.values() for key in rows}
    return words_in(" ".join(keys)) - words_in(" ".join([*megatrons, *FIELDS]))


def words_in_strings(path):
    """Docstrings are left out: they may give a trainer's key as an example."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    strings = [n.value for n in nodes if isinstance(n, ast.Constant) and n not in docstrings]
    return words_in(" ".join(text for text in strings if isinstance(text, str)))


@pytest.fixture(scope="module")
def words_outside():
    found = {}
    for path in PACKAGE.rglob("*.py"):
        name = path.relative_to(PACKAGE).as_posix()
        if not name.startswith("trainers/"):
            shared = [words for start, words in SHARED_WORDS.items() if name.startswith(start)]
            found[name] = words_in_strings(path).difference(*shared)
    return found


@pytest.mark.parametrize("folder", TRAINERS, ids=lambda folder: folder.name)
def test_only_its_own_folder_names_a_trainers_keys(folder, words_outside):
    keys = distinctive_keys(folder)
    inside = set().union(*map(words_in_strings, folder.glob("*.py")))
    assert keys & inside, "the search does not even find the trainer's own reader"
    named = {path: words & keys for path, words in words_outside.items()}
    assert {path: words for path, words in named.items() if words} == {}
