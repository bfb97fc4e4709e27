"""Seeded edits of command lines, for comparing verdicts with Megatron's."""

import dataclasses
import re
import shlex
import traceback
from pathlib import Path

from moeconf import validate
from moeconf.flags.table import RENAMED
from moeconf.formats.reading import FIELDS
from moeconf.releases import DEFAULT
from tests.formats.helpers import FLAG_RULES
from tests.formats.oracle import TARGET, ask_megatron, differences

FLAGS, DEFAULTS = DEFAULT.flags.flags, DEFAULT.flags.defaults
_PACKAGE = Path(__file__).parents[2] / "moeconf"
_SOURCE = "".join(
    path.read_text()
    for folder in ("formats/megatron", "flags", "rules/command_line")
    for path in sorted((_PACKAGE / folder).glob("*.py"))
)
_CONSULTED = set(re.findall(r'(?:\ba\.|\bself\.|")(\w+)', _SOURCE))
_OTHER_FILES = {"yaml_cfg", "use_checkpoint_args", "te_precision_config_file"}
MODEL_FLAGS = [
    name
    for name, flag in FLAGS.items()
    if (RENAMED.get(flag.dest, flag.dest) in FIELDS or flag.dest in _CONSULTED)
    and flag.dest not in _OTHER_FILES
    and not flag.dest.startswith("heterogeneous")
]
_CONSULTED_FLAGS = [name for name in MODEL_FLAGS if FLAGS[name].dest in _CONSULTED]
_TEXT = {
    "hybrid_layer_pattern": [
        "M*M*",
        "M*|ME|M*|ME",
        "MEME/*E/*E",
        "M+ME|M+ME",
        "CEHEWE",
        "DE-D",
        "M*/M/E",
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


def random_flag(rng):
    """One flag with a value that its parser takes, or one of the rules' own examples."""
    if rng.random() < 0.15:
        return shlex.split(rng.choice(FLAG_RULES).bad)
    name = rng.choice(_CONSULTED_FLAGS if rng.random() < 0.7 else MODEL_FLAGS)
    flag = FLAGS[name]
    if flag.kind is None:
        return [name]
    options = flag.choices or _TEXT.get(flag.dest) or _BY_KIND.get(flag.kind)
    if not options:
        return [name, DEFAULTS[flag.dest]] if isinstance(DEFAULTS[flag.dest], str) else []
    count = 2 if flag.nargs and flag.kind == "int" else 1
    return [name, *(str(rng.choice(options)) for _ in range(count))]


def random_target(rng):
    variables = TARGET.variables | {"CUDA_DEVICE_MAX_CONNECTIONS": rng.choice("1118")}
    unset = dict.fromkeys(["PYTORCH_CUDA_ALLOC_CONF", "CUDA_GRAPHS_USE_NODE_PRIORITY"], "")
    device = rng.choice(["h100", "h100", "b200"])
    return dataclasses.replace(TARGET, device=device, variables=unset | variables)


def disagreement(words, env, scratch):
    """How moeconf differs from Megatron on a command line, or None.

    Errors of origin `launch` and `schema` may go beyond Megatron's, which misses such faults.
    """
    scratch.write_text(shlex.join(words))
    report, theirs = validate(scratch, env=env), ask_megatron(words, env)
    if isinstance(theirs, BaseException):
        if report.ok and not any(found.code in ("ARG004", "ARG009") for found in report.warnings):
            site = traceback.extract_tb(theirs.__traceback__)[-1]
            return f"missed {Path(site.filename).name}:{site.lineno}", str(theirs)
        return None
    if refusals := [found for found in report.errors if found.origin == "megatron"]:
        return f"false {refusals[0].code}", refusals[0].message
    if report.ok and report.config is None:
        return "incomplete", ""
    if report.ok and (differing := differences(theirs, report.values)):
        return f"differs {', '.join(differing)}", str(differing)
    return None
