"""Seeded edits of command lines, for comparing verdicts with Megatron's."""

import dataclasses
import functools
import re
import shlex
from pathlib import Path
from typing import Any, NamedTuple

from moeconf import validate
from moeconf.config.versions import MINORS
from moeconf.flags.table import RENAMED
from moeconf.readers.values import FIELDS
from moeconf.releases import release
from moeconf.rules.command_line.declare import EXAMPLE_FLAGS
from tests.readers.helpers import FLAG_RULES
from tests.readers.oracle import TARGET, differences

_MOE = "--num-experts 8 --bf16 --swiglu --disable-bias-linear"
BASES = {
    "dense": EXAMPLE_FLAGS,
    "moe": f"{EXAMPLE_FLAGS} {_MOE}",
    "spread": f"{EXAMPLE_FLAGS} {_MOE} --position-embedding-type rope --use-distributed-optimizer "
    "--tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 2 "
    "--expert-model-parallel-size 2 --moe-token-dispatcher-type alltoall --moe-grouped-gemm",
    "latent": f"{EXAMPLE_FLAGS} {_MOE} --position-embedding-type rope --multi-latent-attention "
    "--q-lora-rank 64 --normalization RMSNorm",
}
_PACKAGE = Path(__file__).parents[2] / "moeconf"
_SOURCE = "".join(
    path.read_text()
    for folder in ("readers/megatron", "flags", "rules/command_line")
    for path in sorted((_PACKAGE / folder).glob("*.py"))
)
_CONSULTED = set(re.findall(r'(?:\ba\.|\bself\.|")(\w+)', _SOURCE))
_OTHER_FILES = {"yaml_cfg", "use_checkpoint_args", "te_precision_config_file"}
_TEXT = {
    "hybrid_layer_pattern": [
        "M*M*",
        "M*|ME|M*|ME",
        "MEME/*E/*E",
        "M+ME|M+ME",
        "CEHEWE",
        "DE-D",
        "M*/M/E",
        "M*M*/DE",
        "KEKE",
    ],
    "hybrid_override_pattern": ["M*M-", "ME|ME"],
    "mtp_hybrid_override_pattern": ["*E"],
    "pipeline_model_parallel_layout": ["Et*4|t*4L", "Et*2|(tt|)*2ttL", "Et|t|tL", "Et*4|t*4mL"],
    "cp_comm_type": ["p2p", "a2a", "a2a+p2p", "all_gather"],
    "cuda_graph_modules": ["attn", "moe_router", "full", "full_iteration", "mlp"],
    "cuda_graph_scope_deprecated": ["attn", "full", "full_iteration", "full_iteration_inference"],
    "recompute_modules": ["moe", "mlp", "layernorm", "moe_act"],
    "offload_modules": ["core_attn", "expert_fc1"],
    "spec": ["local"],
}
_BY_KIND = {
    "int": ["1", "2", "2", "3", "4", "4", "8", "16", "0", "64", "1024"],
    "float": ["0", "0.01", "0.5", "1", "2"],
    "pattern": ["1", "2", "([0]*2+[1]*6)", "[1,0]*4"],
    "ints": ["127,0"],
}


class Case(NamedTuple):
    """A command line, as additions to a base, and how its target differs from `TARGET`."""

    base: str
    added: str
    target: dict[str, Any]

    def words(self, bases=BASES):
        return shlex.split(f"{bases[self.base]} {self.added}")

    def env(self, minor):
        versions = TARGET.versions | self.target.get("versions", {}) | {"megatron-core": minor}
        variables = TARGET.variables | _VARIABLES | self.target.get("variables", {})
        changes = self.target | {"versions": versions, "variables": variables}
        return dataclasses.replace(TARGET, **changes)


_VARIABLES = dict.fromkeys(["PYTORCH_CUDA_ALLOC_CONF", "CUDA_GRAPHS_USE_NODE_PRIORITY"], "")
_VARIABLES["NCCL_ALGO"] = "Ring"
EXAMPLES = [Case("dense", rule.bad, rule.env) for rule in FLAG_RULES] + [
    # ARG310 in the releases where its own example does not set it off.
    Case(
        "dense",
        "--cuda-graph-impl local --cuda-graph-scope full_iteration_inference "
        "--bf16 --fp8-format hybrid",
        {},
    )
]


@functools.cache
def _pools(minor):
    """The flags that moeconf's code reads, and then all that bear on the model."""
    flags = release(minor).flags.flags
    model = [
        name
        for name, flag in flags.items()
        if (RENAMED.get(flag.dest, flag.dest) in FIELDS or flag.dest in _CONSULTED)
        and flag.dest not in _OTHER_FILES
        and not flag.dest.startswith("heterogeneous")
    ]
    return [name for name in model if flags[name].dest in _CONSULTED], model


def random_flags(rng, minor):
    """One flag with a value that its parser takes, or most of one of the rules' own examples."""
    minor = rng.choice(MINORS) if rng.random() < 0.05 else minor
    if rng.random() < 0.15:
        rule = rng.choice([rule for rule in FLAG_RULES if minor in rule.span])
        flags = re.split(" (?=--)", rule.bad)
        return shlex.split(" ".join(flag for flag in flags if rng.random() < 0.85))
    table = release(minor).flags
    name = rng.choice(_pools(minor)[rng.random() < 0.4])
    flag, default = table.flags[name], table.defaults[table.flags[name].dest]
    if flag.kind is None:
        return [name]
    options = flag.choices or _TEXT.get(flag.dest) or _BY_KIND.get(flag.kind)
    if not options:
        return [name, default] if isinstance(default, str) else []
    count = 2 if flag.nargs and (flag.kind == "int" or rng.random() < 0.2) else 1
    return [name, *(str(rng.choice(options)) for _ in range(count))]


def random_case(rng, minor, accepted=()):
    """Add flags to a base, or to one of the cases that Megatron has `accepted`."""
    parent = rng.choice(accepted or [Case(base, "", {}) for base in BASES])
    added = shlex.split(parent.added)
    added += [word for _ in range(rng.randint(1, 3)) for word in random_flags(rng, minor)]
    variables = {"CUDA_DEVICE_MAX_CONNECTIONS": rng.choice("1118")}
    if "--deterministic-mode" in added:
        variables["NCCL_ALGO"] = rng.choice(["Ring", "Ring", "Tree", "Ring,NVLS", ""])
    target = {"gpus": rng.choice([8, 64]), "device": rng.choice(["h100", "h100", "b200"])}
    return Case(parent.base, shlex.join(added), target | {"variables": variables})


def judged(words, env, scratch):
    scratch.write_text(shlex.join(words))
    return validate(scratch, env=env)


def disagreement(report, theirs):
    """How a report differs from Megatron's values, or from its refusal (a text), or else None.

    Errors of origin `launch` and `schema` may go beyond Megatron's, which misses such faults.
    """
    if isinstance(theirs, str):
        warned = any(found.code in ("ARG004", "ARG009") for found in report.warnings)
        return f"missed {theirs}" if report.ok and not warned else None
    for found in report.errors:
        if found.origin == "megatron" or found.code in ("ARG001", "ARG002", "ARG003"):
            return f"false {found.code}: {found.message}"
    if report.ok and report.config is None:
        return "incomplete"
    if report.ok and (differing := differences(theirs, report.values)):
        return f"differs {', '.join(differing)}: {differing}"
    return None
