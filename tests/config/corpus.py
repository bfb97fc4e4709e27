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
