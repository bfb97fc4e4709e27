"""Compare every experts class of transformers under `moeconf` with its own eager forward.

TRITON_INTERPRET=1 python -m scripts.sweep_transformers

Prints a row for each class. Exits with 1 if a class differs or cannot be run.

Then it lists the MoE model types, and whether their default config.json is read, with moeconf's
parameter count beside that of transformers. `--families` prints only that part.
"""

import ast
import importlib
import inspect
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from moeconf import validate
from moeconf.config.subject import Subject
from moeconf.model.parameters import Model
from moeconf.readers.huggingface.families import FAMILIES
from moeconf_kernels.activation import Activation
from moeconf_kernels.fused.experts import why_not_fused
from moeconf_kernels.hf import register_transformers
from moeconf_kernels.hf.gates import activation_of

TOKENS, TOP_K, EXPERTS, HIDDEN, WIDTH = 24, 2, 4, 32, 24
TOLERANCE = 2e-5
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
SIZES = dict.fromkeys(EXPERT_COUNTS, EXPERTS) | {
    "hidden_size": HIDDEN,
    "moe_hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "moe_intermediate_size": WIDTH,
}


class Shrunk:
    """A config with small sizes, and its own value for everything else."""

    def __init__(self, config: object) -> None:
        vars(self).update(SIZES, config=config)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.config, name)


def experts_classes() -> Iterator[tuple[str, str]]:
    """The module and name of each class that carries the interface's decorator."""
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        if "@use_experts_implementation" not in (source := path.read_text(encoding="utf-8")):
            continue
        for node in ast.parse(source).body:
            decorators = node.decorator_list if isinstance(node, ast.ClassDef) else []
            if any("use_experts_implementation" in ast.unparse(each) for each in decorators):
                yield f"transformers.models.{path.parent.name}.{path.stem}", node.name


def build(module_name: str, class_name: str) -> Any:
    """The experts, from the defaults of the family's nearest config that has an expert count."""
    configs = importlib.import_module(module_name.replace(".modeling_", ".configuration_"))
    names = [name for name in vars(configs) if name.endswith("Config") and "PreTrained" not in name]
    names.sort(key=lambda name: not class_name.startswith(name.removesuffix("Config")))
    for name in names:
        config_class = getattr(configs, name)
        if any(
            hasattr(config_class, count) or count in getattr(config_class, "attribute_map", ())
            for count in EXPERT_COUNTS
        ):
            experts_class = getattr(importlib.import_module(module_name), class_name)
            by_layer = "layer_idx" in inspect.signature(experts_class).parameters
            return experts_class(Shrunk(config_class()), **{"layer_idx": 0} if by_layer else {})
    raise LookupError("no config of the family has an expert count")


def randomise(experts: torch.nn.Module) -> None:
    """Give the first product a spread of about 6, so that clamps at 7 and 10 are met often."""
    for name, parameter in experts.named_parameters(recurse=False):
        torch.nn.init.normal_(parameter, std=1.0 if "up_proj" in name else 0.1)


def results(experts: Any, implementation: str, *inputs: torch.Tensor) -> list[torch.Tensor]:
    """The output, and the gradients of the tokens, the routing weights and every parameter."""
    x, ids, weights, grad_y = inputs
    experts.config._experts_implementation = implementation
    y = experts(x, ids, weights)
    return [y, *torch.autograd.grad(y, [x, weights, *experts.parameters()], grad_y)]


def worst_error(experts: Any, device: torch.device) -> float:
    torch.manual_seed(0)
    randomise(experts.to(device))
    x, grad_y = torch.randn(2, TOKENS, HIDDEN, device=device).unbind()
    weights, ids = torch.rand(TOKENS, EXPERTS, device=device).topk(TOP_K)
    inputs = x.requires_grad_(), ids, weights.requires_grad_(), grad_y
    pairs = zip(*(results(experts, name, *inputs) for name in ("moeconf", "eager")), strict=True)
    errors = [(found - expected).norm() / expected.norm() for found, expected in pairs]
    return torch.stack(errors).max().item()


def describe_layout(experts: Any) -> str:
    columns = "concatenated" if experts.is_concatenated else "interleaved"
    words = [columns if experts.has_gate else "no gate"]
    return ", ".join(words + ["transposed"] * experts.is_transposed + ["biased"] * experts.has_bias)


def describe_activation(experts: Any) -> str:
    if getattr(experts, "has_post_expert_norm", False):
        return "falls back"
    if not isinstance(activation := activation_of(experts), Activation):
        return "own function"
    words = [f"fused {activation.function}"]
    if activation.clamp:
        words.append(f"clamp {activation.clamp:g}")
    if activation.linear_offset:
        words.append(f"offset {activation.linear_offset:g}")
    return ", ".join(words)


def moe_model_types() -> Iterator[str]:
    """One for each family of transformers whose configs declare a count of experts."""
    declares = re.compile(rf"^    ({'|'.join(EXPERT_COUNTS)}):", re.MULTILINE)
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/configuration_*.py")):
        if declares.search(path.read_text(encoding="utf-8")):
            yield path.parent.name


def language_model(config: Any) -> Any:
    """The decoder of a config, without its output layer, on the meta device."""
    text = config.get_text_config()
    module = type(text).__module__.replace(".configuration_", ".modeling_")
    classes = vars(importlib.import_module(module))
    name = type(text).__name__.removesuffix("Config") + "Model"
    with torch.device("meta"):
        return (classes.get(name) or classes[name.replace("Text", "ThinkerText")])(text)


def parameter_counts(values: dict[str, Any], decoder: Any) -> tuple[int, int]:
    """Ours and transformers', without the MTP layers, which it does not build."""
    untied = not values["share_embeddings_and_output_weights"]
    output_layer = untied * values["vocab_size"] * values["hidden_size"]
    theirs = sum(parameter.numel() for parameter in decoder.parameters()) + output_layer
    return Model(Subject.resolved(values)).backbone().total(), theirs


def compare_family(name: str) -> list[str]:
    config = transformers.AutoConfig.for_model(name)
    report = validate(json.loads(config.to_json_string(use_diff=False)))
    findings = ", ".join(dict.fromkeys(found.code for found in report.diagnostics))
    try:
        ours, theirs = parameter_counts(report.values, language_model(config))
    except Exception as failure:
        return [findings, "", f"not counted: {failure!r}"[:80]]
    return [findings, f"{ours:,}", f"{theirs - ours:+,}"]


def sweep_families() -> None:
    names = list(moe_model_types())
    print("| Model type | Findings | Parameters | More in transformers |\n|---|---|---|---|")
    for name in (read := [name for name in names if name in FAMILIES]):
        print(f"| {name} | {' | '.join(compare_family(name))} |")
    print(f"\n{len(read)} of {len(names)} MoE model types are read.", end=" ")
    print(f"Refused: {', '.join(name for name in names if name not in FAMILIES)}.")


def main() -> int:
    if "--families" in sys.argv[1:]:
        sweep_families()
        return 0
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if obstacle := why_not_fused(device):
        sys.exit(f"Nothing to compare: {obstacle}.")
    register_transformers()
    print("| Family | Class | Layout | Activation | Error |\n|---|---|---|---|---|")
    passed = []
    for module_name, class_name in experts_classes():
        try:
            experts = build(module_name, class_name)
            error = worst_error(experts, device)
            cells = [describe_layout(experts), describe_activation(experts), f"{error:.0e}"]
            passed.append(error <= TOLERANCE)
        except Exception as failure:
            cells = ["", "", f"not run: {failure!r}"]
            passed.append(False)
        print(f"| {module_name.split('.')[2]} | `{class_name}` | {' | '.join(cells)} |")
    versions = f"transformers {transformers.__version__}, {device.type}"
    print(f"\n{sum(passed)} of {len(passed)} classes are within {TOLERANCE:g} ({versions}).\n")
    sweep_families()
    return 0 if passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
