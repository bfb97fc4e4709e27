"""Each exported rule against its Python verdict."""

import functools
import random

import pytest

from moeconf.classes import class_for
from moeconf.config.subject import Unknown
from moeconf.engine import Job, Target, evaluate
from moeconf.releases import DEFAULT
from moeconf.rules import all_rules
from moeconf.rules.declare import Rule
from moeconf.rules.reference import examples
from moeconf.schema.cases import record
from moeconf.schema.kinds import Kinds
from moeconf.schema.rules import conditionals, exported_rules
from tests.schema.helpers import DENSE, edited, flagged, rule_validators, validator

EDITS_PER_RULE = 40
KINDS = Kinds(DEFAULT)
DEPRECATED = {name for name, field in KINDS.fields.items() if field.deprecated}
# The schema tells only some failures of these. tests/test_released.py lists all exported rules.
EXPORTED_IN_PART = """
ATT001 ATT002 ATT003 BAT502 CTX008 CTX503 CTX506 DEP003 DEP007 DEP008 DSP501 DSP503 DSP505 DSP507
FUS501 FUS502 FUS510 GRF003 GRF004 GRF005 GRF007 GRF009 GRF010 GRF011 GRF013 GRF014 GRF015 GRF019
MOE020 MOE503 MOE505 MOE507 MOE508 NUM004 OFF001 OFF006 OVL002 PAR002 PAR003 PAR010 PAR011 PIP013
PIP501 PIP502 PIP505 PIP506 RTR006 RTR007 RTR008 RTR013 RTR014 RTR501 SEQ501 VAR003 VAR011 VAR020
"""


@functools.cache
def recordings():
    return {rule.code: recording for rule, recording in exported_rules(KINDS)}


def errors(config):
    findings = evaluate(Job(class_for(config), config), DEFAULT, Target()).findings
    diagnostics = (finding.diagnostic for finding in findings)
    return {found.code for found in diagnostics if found.severity == "error"}


def test_which_rules_are_exported_whole():
    assert rule_validators().keys() == recordings().keys()
    in_part = [code for code, recording in recordings().items() if not recording.complete]
    assert sorted(in_part) == EXPORTED_IN_PART.split()


def test_messages_give_code_reason_and_hint():
    for conditional in validator().schema["allOf"][1:]:
        rule = all_rules()[conditional["$comment"].split()[0]]
        assert conditional["then"]["errorMessage"].startswith(f"{rule.code}: ")
        assert conditional["then"]["errorMessage"].endswith(rule.hint)


def test_failing_examples_are_flagged_unless_ignored():
    for code, check in rule_validators().items():
        failing, _ = examples(all_rules()[code])
        assert not check.is_valid(failing), code
        assert check.is_valid(failing | {"ignored_rules": [code]}) == all_rules()[code].ignorable, (
            code
        )


def test_verdicts_agree_around_the_examples():
    verdicts = {True: set(), False: set()}
    for code, check in rule_validators().items():
        rng, rule, recording = random.Random(code), all_rules()[code], recordings()[code]
        failing, passing = examples(rule)
        mentioned = [name for case in recording.cases for name in case]
        names = list(dict.fromkeys([*failing, *passing, *mentioned]))
        configs = [{k: v for k, v in failing.items() if k != name} | DENSE for name in failing]
        configs += [edited(rng, failing, names) for _ in range(EDITS_PER_RULE)]
        for config in configs:
            found, verdict = errors(config), not check.is_valid(config)
            verdicts[verdict].add(code)
            if verdict:  # an earlier finding may keep the rule from running
                spoiled = "CFG012" in found or any(all_rules()[c].spoils for c in found)
                assert code in found or spoiled, (code, config)
            elif recording.complete and config.keys().isdisjoint(DEPRECATED - failing.keys()):
                assert code not in found, (code, config)
    assert verdicts[True] == verdicts[False] == recordings().keys()


@pytest.mark.parametrize(
    ("edit", "codes"),
    [
        # A default counts where the key is absent.
        ({"num_moe_experts": 8, "moe_router_topk": 1}, {"RTR001"}),
        ({"num_moe_experts": 8, "moe_router_topk": 1, "moe_router_pre_softmax": True}, set()),
        # A derived value counts, not the given one: this factor means "unlimited".
        ({"moe_pad_expert_input_to_capacity": True, "moe_expert_capacity_factor": -1}, {"RTR009"}),
        # Two numbers are compared where one is a usual size.
        ({"num_moe_experts": 60, "expert_model_parallel_size": 8}, {"MOE503"}),
        ({"num_moe_experts": 60, "expert_model_parallel_size": 4}, set()),
    ],
    ids=str,
)
def test_the_whole_schema_agrees(edit, codes):
    assert flagged(DENSE | edit) == errors(DENSE | edit) == codes
    assert validator().is_valid(DENSE | edit) == (not codes)


def export(condition, bad):
    """Whether the recording of a made-up rule is complete, and a test of configs against it."""

    def check(c):
        if condition(c):
            yield "broken"

    rule = Rule("TST001", "made_up", "megatron", "error", "", "", check, bad=bad)
    if (recording := record(rule, KINDS)) is None:
        return None
    schema = validator().evolve(schema={"allOf": list(conditionals(rule, recording.cases, KINDS))})
    return recording.complete, lambda **edit: not schema.is_valid(DENSE | edit)


def test_the_default_of_an_absent_key_follows_the_class():
    complete, flags = export(lambda c: c.fp16 and c.normalization == "LayerNorm", {"fp16": True})
    assert complete
    assert flags(fp16=True)
    assert not flags(fp16=True, multi_latent_attention=True)
    assert not flags(fp16=True, multi_latent_attention="${mla}")
    assert flags(fp16=True, multi_latent_attention=True, normalization="LayerNorm")


def test_a_derived_field_is_traced_to_the_keys_of_the_file():
    bad = {"tensor_model_parallel_size": 2}
    complete, flags = export(lambda c: c.expert_tensor_parallel_size > 1, bad)
    assert complete
    assert flags(**bad)
    assert flags(expert_tensor_parallel_size=2)
    assert not flags(**bad, expert_tensor_parallel_size=1)


def test_a_migrated_field_is_not_taken_for_its_default():
    _, flags = export(lambda c: c.fp16 and c.recompute_granularity is None, {"fp16": True})
    assert flags(fp16=True)
    assert not flags(fp16=True, moe_layer_recompute=True)


def test_only_the_paths_that_can_be_followed_are_exported():
    def condition(c):
        return c.fp16 and (c.bf16 or c.hidden_size * c.num_layers > 100)

    complete, flags = export(condition, {"fp16": True, "bf16": True})
    assert not complete
    assert flags(fp16=True, bf16=True)
    assert not flags(fp16=True)


def test_a_size_is_not_tried_against_what_is_known_of_it():
    def condition(c):
        return c.num_layers % 2 and 6 % c.num_layers

    _, flags = export(condition, {"num_layers": 5})
    assert [layers for layers in range(1, 9) if flags(num_layers=layers)] == [5, 7]


def raises_unknown(c):
    raise Unknown("gpus")


@pytest.mark.parametrize(
    "condition",
    [
        lambda c: c.hidden_size * c.num_layers > 100,
        lambda c: c.hidden_size**2 > 100,
        lambda c: len(range(c.num_layers)) > 2,
        lambda c: c.config_logger_dir.startswith(""),
        lambda c: c.changed("fp16"),
        lambda c: c.gpus > 1,
        raises_unknown,
    ],
)
def test_what_cannot_be_recorded_is_refused(condition):
    assert export(condition, {"fp16": True}) is None
