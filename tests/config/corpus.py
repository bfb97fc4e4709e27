"""Megatron's recorded verdicts, and what it takes to agree with one."""

import json
from pathlib import Path

import moeconf
from moeconf import Environment
from moeconf.classes.base import construct
from moeconf.engine import Job, Target

FOLDER = Path(__file__).with_name("conformance")
FIELDS = json.loads((FOLDER / "fields.json").read_text())
CASES = [json.loads(line) for line in (FOLDER / "cases.jsonl").read_text().splitlines()]
ORACLE_TARGET = Environment(device="h100", variables={})
"""The machine that the oracle pretends to be."""

BASE = {"num_layers": 8, "hidden_size": 1024, "num_attention_heads": 16}
FULL_STACK = {
    "device": "sm_90",
    "versions": {"transformer_engine": "99", "torch": "99", "deep_gemm": "2"},
    "variables": {},
}
_USUAL = {
    "class": "TransformerConfig",
    "target": {},
    "verdict": "reject",
    "derived": {},
    "warned": 0,
}


def environment(target, minor):
    """The full stack with that release, but for what `target` says."""
    versions = FULL_STACK["versions"] | target.get("versions", {}) | {"megatron-core": minor}
    return Environment(**FULL_STACK | target | {"versions": versions})


def packed(case):
    """A case as one line, without what most cases share."""
    config = {name: value for name, value in case["config"].items() if BASE.get(name, ...) != value}
    kept = {key: case[key] for key in _USUAL if case.get(key, _USUAL[key]) != _USUAL[key]}
    site = {"site": case["site"]} if "site" in case else {}
    return json.dumps({"config": config} | kept | site, separators=(",", ":"))


def recorded(minor):
    lines = map(json.loads, (FOLDER / f"{minor}.jsonl").read_text().splitlines())
    return [_USUAL | case | {"config": BASE | case["config"]} for case in lines]


def check(case, env=None, ignore=frozenset()):
    cls = getattr(moeconf, case["class"])
    return construct(Job(cls, case["config"]), Target(env or Environment(), ignore))


def disagreements(case, report):
    """How a report differs from the oracle's answer in `case`."""
    refusals = [found for found in report.errors if found.origin != "launch"]
    if case["verdict"] == "reject":
        if not refusals:
            yield f"accepted, but Megatron refuses at {case['site']}"
        elif "fields" in case and not any(set(f.fields) & set(case["fields"]) for f in refusals):
            yield f"no finding names one of {case['fields']}"
        return
    yield from (f"refused with {found.code}: {found.message}" for found in refusals)
    for name, value in case["derived"].items():
        if report.values.get(name, ...) != value:
            yield f"{name} is {report.values.get(name, ...)}, but Megatron derives {value}"
    warnings = [found.code for found in report.warnings if found.origin == "megatron"]
    if bool(warnings) != bool(case["warned"]):
        yield f"warned with {warnings}, but Megatron gives {case['warned']} warnings"
