"""Compare moeconf with the real Megatron on random configs.

    python -m scripts.fuzz_against_megatron --cases 100000 --seed 1

Configs are mutations and crossings of the conformance corpus, of the rules' examples and of earlier
finds, on targets with random package versions and GPUs. Verdicts, warnings, derived values, init
methods and the fixed point must agree, but for what docs/megatron-differences.md lists.
"""

import argparse
import dataclasses
import random
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

from packaging.version import Version

import moeconf
from moeconf.classes.base import construct
from moeconf.classes.export import megatron_values, plain_values
from moeconf.config import typecheck
from moeconf.config.catalog import catalog_of
from moeconf.engine import Job, Target, evaluate
from moeconf.releases import DEFAULT
from moeconf.rules import CONFIG, all_rules, rules_in
from tests.config.conformance import oracle
from tests.config.corpus import BASE, CASES, disagreements

Values = dict[str, Any]

FIELDS = {
    name: field
    for name, field in catalog_of(moeconf.MLATransformerConfig).fields.items()
    if not field.extension and not name.endswith("init_method")
}
NUMBERS = (-1, 0, 0.25, 0.5, 1, 1, 2, 2, 3, 4, 4, 5, 6, 8, 12, 16, 31, 32, 64, 65, 128, 4096)
LAUNCH_RULES = frozenset(
    c for c, r in all_rules().items() if r.origin == "launch" and c != "DEP009"
)
STRICTER = ("ATT002", "NUM010")
"""Schema errors about values that Megatron takes and that cannot work."""


class Mutator:
    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        examples = [BASE | dict(r.bad) for r in rules_in(CONFIG) if r.origin == "megatron"]
        seeds = [case["config"] for case in CASES] + examples
        self.seeds = [seed for seed in seeds if seed.keys() <= FIELDS.keys() and _well_typed(seed)]
        self.accepted = [case["config"] for case in CASES if case["verdict"] == "accept"]
        self.settings = [
            item for seed in self.seeds for item in seed.items() if item[0] not in BASE
        ]
        self.in_play = sorted({name for name, _ in self.settings})

    def config(self) -> Values:
        rng = self.rng
        config = dict(rng.choice(self.accepted if rng.random() < 0.7 else self.seeds))
        if rng.random() < 0.3:
            config |= rng.choice(self.accepted)
        for _ in range(rng.randint(1, 3)):
            dice = rng.random()
            if dice < 0.3:
                config.update([rng.choice(self.settings)])
            elif dice < 0.4 and (optional := [name for name in config if name not in BASE]):
                del config[rng.choice(optional)]
            else:
                names = config if dice < 0.65 else self.in_play if dice < 0.95 else FIELDS
                name = rng.choice(list(names))
                if _well_typed({name: (value := self.value(name, FIELDS[name].shape, config))}):
                    config[name] = value
        return config

    def value(self, name: str, shape: typecheck.Shape, config: Values) -> Any:
        rng = self.rng
        if name == "pipeline_model_parallel_layout":
            return self.layout(config)
        match shape:
            case typecheck.Flag():
                return rng.random() < 0.6
            case typecheck.Number():
                return rng.choice(NUMBERS)
            case typecheck.Choice():
                return rng.choice(shape.choices)
            case typecheck.AnyOf():
                return self.value(name, rng.choice(shape.options), config)
            case typecheck.ListOf():
                length = rng.choice([0, 1, 1, 2, 2, 3, min(config["num_layers"], 64)])
                entries = [self.value(name, shape.item, config) for _ in range(length)]
                return ",".join(entries) if "graph" in name and rng.random() < 0.3 else entries
            case typecheck.Record():
                keys = [key for key in shape.items if key in shape.required or rng.random() < 0.5]
                return {key: self.value(key, shape.items[key], config) for key in keys}
        return None

    def layout(self, config: Values) -> str | list[list[str]]:
        rng = self.rng
        decoders, mtp = min(config["num_layers"], 64), min(config.get("mtp_num_layers") or 0, 4)
        letters = ["E", *"t" * decoders, *"m" * mtp, "L"]
        stages = min(config.get("pipeline_model_parallel_size", 1), 8) * rng.randint(1, 3)
        for _ in range(stages - 1):
            letters.insert(rng.randint(0, len(letters)), "|")
        if rng.random() < 0.4:
            moved = letters.pop(rng.randrange(len(letters)))
            new = rng.choice([moved, moved, "", ",", "t*1", "(t)*1", "(|)*2", "m*0", "(", " ", "*"])
            letters.insert(rng.randint(0, len(letters)), new)
        text = "".join(letters)
        if rng.random() < 0.3:
            words = {"E": "embedding", "t": " Decoder", "m": "mtp", "L": "loss", "*": "encoder"}
            return [[words.get(letter, letter) for letter in stage] for stage in text.split("|")]
        return text.replace("ttt", "t*3").replace("t|t|", "(t|)*2")


def _well_typed(config: Values) -> bool:
    try:
        for name, value in config.items():
            FIELDS[name].shape.check(value)
    except typecheck.Mismatch:
        return False
    return True


def random_target(rng: random.Random) -> moeconf.Environment:
    """Pick a target, and make Megatron believe that it runs there."""
    engine = rng.choice(["2.2", "2.3", "2.6", "2.9", "2.10", "2.14", "2.17", *["2.18"] * 14])
    torch = rng.choice(["2.5", "2.6", *["2.7"] * 8])
    generation = rng.choice([8, 9, 9, 9, 10])
    deep_gemm = rng.choice([None, "2", "2", "2"])
    oracle.configs.get_te_version = lambda: Version(engine)
    oracle.configs.is_te_min_version = lambda least: Version(engine) >= Version(least)
    oracle.configs.is_torch_min_version = lambda least: Version(torch) >= Version(least)
    oracle.torch.cuda.get_device_capability = lambda: (generation, 0)
    invariant = oracle.core("transformer.custom_layers.batch_invariant_kernels")
    invariant.HAVE_DEEPGEMM_BF16 = deep_gemm is not None
    versions = {"transformer_engine": engine, "torch": torch, "deep_gemm": deep_gemm}
    return moeconf.Environment(device=f"sm_{generation}0", versions=versions, variables={})


def compare(case: Values, env: moeconf.Environment) -> Iterator[str]:
    cls, target = getattr(moeconf, case["class"]), Target(env, LAUNCH_RULES)
    findings, values, _ = evaluate(Job(cls, case["config"]), DEFAULT, target)
    report = moeconf.Report([found.diagnostic for found in findings], None, plain_values(values))
    if any(found.code in STRICTER for found in report.errors):
        return
    yield from disagreements(case, report)
    if case["verdict"] == "accept" and all(found.code == "DEP009" for found in report.errors):
        yield from compare_resolved(case, report, values, target)


def compare_resolved(
    case: Values, report: moeconf.Report, values: Values, target: Target
) -> Iterator[str]:
    cls = getattr(moeconf, case["class"])
    theirs, _ = oracle.construct(oracle.CLASSES[case["class"]], case["config"])
    for name in ("init_method", "output_layer_init_method", "embedding_init_method"):
        if values[name].std != getattr(theirs, name).keywords["std"]:
            yield f"{name} is {values[name]}, but Megatron derives {getattr(theirs, name)}"
    resolved = {name: report.values[name] for name in FIELDS if hasattr(theirs, name)}
    again = oracle.judge(case["class"], resolved)
    if (again["verdict"] == "accept") != report.ok or again.get("derived"):
        yield f"of the resolved config, which drew {report.errors}, Megatron says {again}"
    if not report.ok:
        return
    ours = construct(Job(cls, report.values), target).config
    if ours is None or ours.to_dict() != report.values:
        yield "the resolved config does not resolve to itself"
    elif (converted := _from_megatron(cls, theirs, target)) != ours:
        yield f"Megatron resolves it to {converted}"


def _from_megatron(cls: Any, theirs: Any, target: Target) -> Any:
    return construct(Job(cls, megatron_values(theirs, catalog_of(cls))), target).config


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    oracle.pretend_full_stack()
    rng = random.Random(args.seed)
    mutator, tally, sites = Mutator(rng), Counter[str](), set()
    plain_fields = {field.name for field in dataclasses.fields(oracle.configs.TransformerConfig)}
    for _ in range(args.cases):
        config, env = mutator.config(), random_target(rng)
        mla = not config.keys() <= plain_fields or rng.random() < 0.2
        case = {"class": "MLATransformerConfig" if mla else "TransformerConfig", "config": config}
        # Megatron's trainer does this before it constructs the config.
        oracle.torch.use_deterministic_algorithms(config.get("deterministic_mode", False))
        case |= oracle.judge(case["class"], config)
        tally[case["verdict"]] += 1
        sites.add(case.get("site"))
        if case["verdict"] == "accept":
            mutator.accepted.append(config)
        for difference in compare(case, env):
            tally["differences"] += 1
            print(f"{difference}\n  {case['class']} {config}\n  {env}")
    print(
        f"{tally['accept']} accepted, {tally['reject']} rejected at {len(sites - {None})} sites, "
        f"{tally['differences']} differences"
    )
    return 1 if tally["differences"] else 0


if __name__ == "__main__":
    sys.exit(main())
