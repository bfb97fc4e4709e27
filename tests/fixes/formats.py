"""One small job in every format that can be edited, with room for more settings."""

import dataclasses
import json
import shlex
from typing import NamedTuple

import yaml

from moeconf import Environment
from moeconf.checking import check
from moeconf.fixes import NoEdits
from moeconf.readers.changes import SetEntry, SetFlag, SetKey, SetOverride
from moeconf.rules.declare import EXAMPLE_BASE
from moeconf.syntax.loader import Loader

MODEL = {
    "model_type": "llama",
    "num_hidden_layers": 8,
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "intermediate_size": 4096,
    "vocab_size": 32000,
    "torch_dtype": "bfloat16",
}
FLAGS = ["--num-layers 8", "--hidden-size 1024", "--num-attention-heads 16"]


def checked(name, text, others=None, **options):
    """The check of a file that is nowhere on disk."""
    return check(name, loader=Loader({name: text, **(others or {})}), **options)


def fixed(result, found):
    """A finding's file, with the edits of its fix."""
    return result.fixes.patch_for([found]).after


def rewritten(name, text, edit, others=None, job=None, **options):
    """The text that gives a job these values, or else the obstacle."""
    result = checked(name, text, others, **options)
    patch = result.fixes.patch({job or result.job: edit})
    return patch.obstacle if isinstance(patch, NoEdits) else patch.after


class Format(NamedTuple):
    name: str
    base: dict | list
    """Its keys, or the words of its launch, a setting at a time."""
    frame: str = "{}"
    gap: str = " \\\n    "
    model: dict | None = None

    def check(self, text, env=None, **options):
        return checked(self.name, text, env=env, model=self.model, **options)

    def text(self, changes=()):
        """The file with these settings added, as far as it has places for them."""
        if isinstance(self.base, dict):
            return self._as_keys(changes)
        words, entries = list(self.base), {}
        for change in changes:
            if isinstance(change, SetFlag):
                words = [word for word in words if word.split()[0] != change.name]
                words.append(shlex.join([change.name, *change.values]))
            elif isinstance(change, SetOverride):
                words = [word for word in words if not word.startswith(f"{change.key}=")]
                words.append(shlex.quote(f"{change.sign}{change.key}={change.text}"))
            elif isinstance(change, SetEntry):
                entries.setdefault(change.holder.name, {})[change.key] = change.value
        words += [shlex.join([name, json.dumps(held)]) for name, held in entries.items()]
        return self.frame.replace("{}", self.gap.join(words))

    def _as_keys(self, changes):
        root = json.loads(json.dumps(self.base))
        for change in changes:
            if isinstance(change, SetEntry):
                change = SetKey((*change.holder.keys, change.key), change.value)
            if isinstance(change, SetKey):
                section = root
                for key in change.keys[:-1]:
                    section = section.setdefault(key, {})
                section[change.keys[-1]] = change.value
        if self.name.endswith(".json"):
            return json.dumps(root, indent=2)
        return yaml.dump(root, Dumper=yaml.CSafeDumper, sort_keys=False)


def target(facts, minor):
    env = Environment(**facts or {})
    return dataclasses.replace(env, versions={"megatron-core": minor} | (env.versions or {}))


_ACTOR = "actor_rollout_ref.actor"
_VERL = ["model_engine=megatron", f"{_ACTOR}.ppo_micro_batch_size_per_gpu=1"]
_VERL_YAML = {
    "defaults": ["ppo_megatron_trainer", "_self_"],
    "actor_rollout_ref": {"actor": {"ppo_micro_batch_size_per_gpu": 1}},
}
_NEMO = {
    "policy": {
        "precision": "bfloat16",
        "max_total_sequence_length": 1024,
        "train_micro_batch_size": 1,
        "train_global_batch_size": 64,
        "megatron_cfg": {"enabled": True, "activation_checkpointing": False},
    }
}
_SIZES = ("tensor_model", "pipeline_model", "context", "expert_model", "expert_tensor")
_NEMO["policy"]["megatron_cfg"] |= {f"{axis}_parallel_size": 1 for axis in _SIZES}

FORMATS = {
    "flat YAML": Format("flat.yaml", EXAMPLE_BASE),
    "flat JSON": Format("flat.json", EXAMPLE_BASE),
    "MODEL_ARGS": Format("args.yaml", {"MODEL_ARGS": dict(map(str.split, FLAGS))}),
    "flag list": Format("flags.txt", FLAGS, "{}\n", "\n"),
    "pasted command": Format("command.txt", FLAGS, "$ python pretrain_gpt.py {}\n", " "),
    "continued lines": Format(
        "run.sh", FLAGS, "torchrun pretrain_gpt.py \\\n    {} 2>&1 | tee log\n"
    ),
    "array": Format(
        "run.sh", FLAGS, 'ARGS=(\n  {}\n)\npython pretrain_gpt.py "${ARGS[@]}"\n', "\n  "
    ),
    "string": Format("run.sh", FLAGS, 'CMD="python pretrain_gpt.py \\\n    {}"\neval "$CMD"\n'),
    "slime": Format("run.sh", FLAGS, "python3 train.py --rollout-batch-size 32 \\\n    {}\n"),
    "verl": Format(
        "run.sh", _VERL, "python3 -m verl.trainer.main_ppo \\\n    {} $@\n", model=MODEL
    ),
    "verl YAML": Format("verl.yaml", _VERL_YAML, model=MODEL),
    "NeMo-RL": Format("nemo.yaml", _NEMO, model=MODEL),
    "ms-swift": Format("run.sh", ["--model a/b"], "megatron sft \\\n    {}\n", model=MODEL),
    "ms-swift YAML": Format("swift.yaml", {"model": "a/b", "train_iters": 10}, model=MODEL),
    "LlamaFactory": Format(
        "factory.yaml",
        {"model_name_or_path": "a/b", "export_hf_on_finish": True, "finetuning_type": "full"},
        model=MODEL,
    ),
    "Bridge": Format("bridge.yaml", {"model": EXAMPLE_BASE, "train": {}}, model=MODEL),
}
