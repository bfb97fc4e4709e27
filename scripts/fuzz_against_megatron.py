"""Compare moeconf with a real release of Megatron on random configs.

    python -m scripts.fuzz_against_megatron [FOLDER] --cases 100000 --seed 1

FOLDER holds the package `megatron`, as an unzipped wheel does; without it the installed release is
asked. Targets have random package versions and GPUs. Fields, verdicts, warnings, derived values,
init methods, the fixed point and the conversions both ways must agree, but for what
docs/megatron-differences.md lists.
"""

import argparse
import dataclasses
import gc
import importlib
import json
import os
import random
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

from packaging.version import Version

import moeconf
from moeconf.classes.base import construct
from moeconf.classes.export import installed_version, megatron_values, plain_values
from moeconf.config.catalog import catalog_of
from moeconf.config.derive import DERIVED
from moeconf.devices import find_device
from moeconf.engine import Job, Target, evaluate
from moeconf.engine.evaluation import Evaluation
from moeconf.releases import release
from moeconf.rules import CONFIG, all_rules, rules_in
from moeconf.rules.reference import examples
from scripts.random_configs import Mutator, Values
from tests.config.corpus import FOLDER, FULL_STACK, disagreements, environment, packed

LAUNCH_RULES = frozenset(
    c for c, r in all_rules().items() if r.origin == "launch" and c != "DEP009"
)
STRICTER = ("ATT002", "NUM010")
"""Schema errors about values that Megatron takes and that cannot work."""
FUSED_GEMM = "NVTE_GROUPED_LINEAR_USE_FUSED_GROUPED_GEMM"
INIT_METHODS = ("init_method", "output_layer_init_method", "embedding_init_method")
RECORDED = 250
"""How many different outcomes a release's recorded cases have."""


def random_target(rng: random.Random) -> Values:
    """How a target differs from the full stack."""
    if rng.random() < 0.5:
        return {}
    engine = rng.choice(["2.2", "2.3", "2.6", "2.9", "2.10", "2.14", "2.17", "2.18", "2.19"])
    torch, deep_gemm = rng.choice(["2.5", "2.6", "2.7", "2.7"]), rng.choice([None, "2"])
    return {
        "device": rng.choice(["sm_80", "sm_90", "sm_100"]),
        "versions": {"transformer_engine": engine, "torch": torch, "deep_gemm": deep_gemm},
        "variables": rng.choice([{}, {FUSED_GEMM: "1"}]),
    }


class Comparison:
    """Asks moeconf and the release of Megatron that can be imported."""

    def __init__(self) -> None:
        self.oracle: Any = importlib.import_module("tests.config.conformance.oracle")
        self.oracle.pretend_full_stack()
        self.release = release(installed_version())
        self.plain_fields, self.fields = (
            {field.name: field for field in dataclasses.fields(cls)}
            for cls in self.oracle.CLASSES.values()
        )

    def field_differences(self) -> Iterator[str]:
        ours = self.release.catalog(moeconf.MLATransformerConfig).fields
        for name in sorted({n for n in ours if not ours[n].extension} | self.fields.keys()):
            if name not in ours or name not in self.fields:
                yield f"only one side has the field {name}"
                continue
            default = self.oracle.to_plain(name, self.oracle.default_of(self.fields[name]))
            if ours[name].default != default:
                yield f"{name} defaults to {ours[name].default}, but in Megatron to {default}"

    def ask(self, config: Values, target: Values, mla: bool = False) -> Values:
        """Make Megatron believe that it runs on the target, and return its answer as a case."""
        oracle, facts = self.oracle, FULL_STACK["versions"] | target.get("versions", {})
        engine, torch = Version(facts["transformer_engine"]), Version(facts["torch"])
        env = environment(target, self.release.minor)
        oracle.configs.get_te_version = lambda: engine
        oracle.configs.is_te_min_version = lambda least: engine >= Version(least)
        oracle.configs.is_torch_min_version = lambda least: torch >= Version(least)
        oracle.torch.cuda.get_device_capability = lambda: find_device(env.device).capability
        invariant = oracle.core("transformer.custom_layers.batch_invariant_kernels")
        invariant.HAVE_DEEPGEMM_BF16 = facts["deep_gemm"] is not None
        os.environ[FUSED_GEMM] = target.get("variables", {}).get(FUSED_GEMM, "0")
        # Megatron's trainer does this before it constructs the config.
        oracle.torch.use_deterministic_algorithms(config.get("deterministic_mode", False))
        mla = mla or not config.keys() <= self.plain_fields.keys()
        name = "MLATransformerConfig" if mla else "TransformerConfig"
        return {"class": name, "config": config, "target": target} | oracle.judge(name, config)

    def _evaluate(self, case: Values) -> tuple[Target, Evaluation]:
        target = Target(environment(case["target"], self.release.minor), LAUNCH_RULES)
        job = Job(getattr(moeconf, case["class"]), case["config"])
        return target, evaluate(job, self.release, target)

    def is_stricter(self, case: Values) -> bool:
        return any(f.diagnostic.code in STRICTER for f in self._evaluate(case)[1].findings)

    def differences(self, case: Values, round_trip: bool) -> Iterator[str]:
        target, (findings, values, _) = self._evaluate(case)
        report = moeconf.Report([f.diagnostic for f in findings], None, plain_values(values))
        if any(found.code in STRICTER for found in report.errors):
            return
        yield from disagreements(case, report)
        if case["verdict"] == "accept" and all(found.code == "DEP009" for found in report.errors):
            yield from self._needless_changes(case, report.values)
            if round_trip:
                yield from self._resolved_differences(case, report, values, target)

    def _needless_changes(self, case: Values, ours: Values) -> Iterator[str]:
        """What Megatron leaves alone must stay, but for deprecated fields, which are reset."""
        catalog = self.release.catalog(getattr(moeconf, case["class"]))
        theirs = catalog.defaults | case["config"] | case["derived"]
        for name, value in ours.items():
            if value != theirs[name] and name in DERIVED and not catalog.fields[name].deprecated:
                yield f"{name} is {value}, but Megatron keeps {theirs[name]}"

    def _resolved_differences(
        self, case: Values, report: moeconf.Report, values: Values, target: Target
    ) -> Iterator[str]:
        oracle, cls = self.oracle, getattr(moeconf, case["class"])
        theirs, _ = oracle.construct(oracle.CLASSES[case["class"]], case["config"])
        for name in INIT_METHODS:
            if values[name].std != getattr(theirs, name).keywords["std"]:
                yield f"{name} is {values[name]}, but Megatron derives {getattr(theirs, name)}"
        resolved = {name: value for name, value in report.values.items() if hasattr(theirs, name)}
        again = oracle.judge(case["class"], resolved)
        if (again["verdict"] == "accept") != report.ok or again.get("derived"):
            yield f"of the resolved config, which drew {report.errors}, Megatron says {again}"
        if not report.ok or again["verdict"] != "accept":
            return
        ours = construct(Job(cls, report.values), target).config
        if ours is None or ours.to_dict() != report.values:
            yield "the resolved config does not resolve to itself"
            return
        converted = megatron_values(theirs, catalog_of(cls))
        if (back := construct(Job(cls, converted), target)).config != ours:
            yield f"Megatron resolves it to {back.config or back.errors}"
        exported = megatron_values(ours.to_megatron(), catalog_of(cls))
        for name, value in converted.items():
            same = exported.get(name) == value or repr(exported.get(name)) == repr(value)
            if not same and name not in INIT_METHODS:
                yield f"to_megatron gives {name}={exported.get(name)!r} for {value!r}"


def record(comparison: Comparison, mutator: Mutator, cases: list[Values]) -> None:
    """Store Megatron's answers to the examples of each rule that has a range, in or out of it, and
    to the smallest random config of each outcome."""
    kept = [
        comparison.ask(mutator.ported(config), rule.env or {}, rule.scope == "mla")
        for rule in rules_in(CONFIG)
        if rule.span and rule.origin == "megatron"
        for config in examples(rule) or ()
    ]
    seen = set(map(_outcome, kept))
    for case in sorted(cases, key=lambda case: len(packed(case))):
        if _outcome(case) not in seen and len(seen) < RECORDED and not comparison.is_stricter(case):
            seen.add(_outcome(case))
            kept.append(case)
    lines = dict.fromkeys(map(packed, kept))
    (FOLDER / f"{comparison.release.minor}.jsonl").write_text("\n".join(lines) + "\n", "utf-8")


def _outcome(case: Values) -> str:
    return json.dumps(case.get("site") or [sorted(case["derived"]), case["warned"]])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--cases", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--round-trips", type=int, default=1, metavar="N", help="every Nth only")
    parser.add_argument("--record", action="store_true", help="rewrite the release's test cases")
    args = parser.parse_args()
    if args.folder:
        if not os.path.isdir(os.path.join(args.folder, "megatron", "core")):
            parser.error(f"{args.folder} holds no megatron/core")
        sys.path.insert(0, args.folder)
    warnings.simplefilter("ignore")
    comparison, rng = Comparison(), random.Random(args.seed)
    mutator, cases = Mutator(rng, comparison.release), []
    gc.freeze()  # or most of the time goes into walking torch's objects
    for difference in (differences := list(comparison.field_differences())):
        print(difference)
    for index in range(args.cases):
        case = comparison.ask(mutator.config(), random_target(rng), mla=rng.random() < 0.2)
        cases.append(case)
        if case["verdict"] == "accept":
            mutator.accepted.append(case["config"])
        for difference in comparison.differences(case, index % args.round_trips == 0):
            differences.append(difference)
            print(f"{difference}\n  {packed(case)}")
    if args.record:
        record(comparison, mutator, cases)
    verdicts = Counter(case["verdict"] for case in cases)
    sites = {case.get("site") for case in cases} - {None}
    print(
        f"{installed_version()}: {verdicts['accept']} accepted, {verdicts['reject']} rejected at "
        f"{len(sites)} sites, {len(differences)} differences"
    )
    return 1 if differences else 0


if __name__ == "__main__":
    sys.exit(main())
