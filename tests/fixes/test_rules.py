"""For every rule with a fix, in each format that can express its example, the edited text passes.

Every rule is tried as flat YAML and as flags. The other formats share the rules out among
themselves, unless EVERY_FORMAT=1 asks for all of them in each, which takes some minutes.
"""

import functools
import os
from collections import Counter

import pytest

from moeconf.config.versions import closest
from moeconf.fixes import NoEdits, Obstacle
from moeconf.readers.changes import SetOption
from moeconf.rules import all_rules
from moeconf.rules.command_line.declare import EXAMPLE_FLAGS
from moeconf.rules.declare import EXAMPLE_BASE
from moeconf.rules.reference import examples, releases_of
from tests.fixes.formats import FORMATS, checked, fixed, target
from tests.readers.helpers import FLAG_RULES

WITH_EVERY_RULE = ("flat YAML", "flag list")
OTHERS = [name for name in FORMATS if name not in WITH_EVERY_RULE]


@functools.cache
def cases():
    """Each rule on fields, with its release and what its example adds to the base."""
    found = []
    for rule in all_rules().values():
        if pair := examples(rule):
            added = {k: v for k, v in pair[0].items() if EXAMPLE_BASE.get(k, ...) != v}
            minor = added.pop("megatron_version", None) or closest(releases_of(rule))
            found.append((rule, minor, added))
    return found


@functools.cache
def base_job(name, minor):
    form, env = FORMATS[name], target({}, minor)
    return form.check(form.text(), env).jobs_with({})[0]


def tally(findings):
    return Counter(found.code for found in findings)


def fault_of_fix(result, found, check_text):
    """What is wrong with a finding's fix, if anything is."""
    patch = result.fixes.patch_for([found])
    if isinstance(patch, NoEdits):
        needs_option = any(isinstance(c, SetOption) for c in result.fixes.changes_for(found))
        return None if patch.obstacle is Obstacle.NO_PLACE and needs_option else patch.obstacle
    before, after = result.report, check_text(patch.after).report
    if tally(after.diagnostics)[found.code] >= tally(before.diagnostics)[found.code]:
        return "the finding stays"
    return tally(after.errors) - tally(before.errors) or None


@pytest.mark.parametrize("name", FORMATS)
def test_the_edited_text_of_each_example_passes(name):
    form, chosen = FORMATS[name], cases()
    if name in OTHERS and not os.environ.get("EVERY_FORMAT"):
        chosen = chosen[OTHERS.index(name) :: len(OTHERS)]
    faults, tried = {}, 0
    for rule, minor, added in chosen:
        env = target(rule.env, minor)
        result = form.check(form.text(base_job(name, minor).changes(added)), env)
        found = next((d for d in result.report.diagnostics if d.code == rule.code), None)
        if found and found.fix:
            tried += 1
            if fault := fault_of_fix(result, found, functools.partial(form.check, env=env)):
                faults[rule.code] = fault
        elif found and any(
            d.fix for d in result.again({}).report.diagnostics if d.code == rule.code
        ):
            faults[rule.code] = "its fix works only as an override"
    assert faults == {}
    assert tried > len(chosen) / 3


def test_the_edited_flags_of_each_rule_on_flags_pass():
    faults, tried = {}, 0
    for rule in FLAG_RULES:
        env = target(rule.env, closest(rule.span.minors))
        check_text = functools.partial(checked, "flags.txt", env=env)
        result = check_text(f"{EXAMPLE_FLAGS} {rule.bad}\n")
        for found, as_override in zip(
            result.report.diagnostics, result.again({}).report.diagnostics, strict=True
        ):
            assert found.fix == as_override.fix, rule.code
            if found.code == rule.code and found.fix:
                tried += 1
                if fault := fault_of_fix(result, found, check_text):
                    faults[rule.code] = fault
    assert faults == {}
    assert tried > 25


@pytest.mark.parametrize(
    "code", ["ACT002", "ACT006", "GRF002", "GRF004", "GRF013", "MOE013", "OFF008"]
)
def test_fixes_of_fields_that_are_no_plain_flag_have_edits(code):
    form = FORMATS["continued lines"]
    ((rule, minor, added),) = [case for case in cases() if case[0].code == code]
    env = target(rule.env, minor)
    result = form.check(form.text(base_job("continued lines", minor).changes(added)), env)
    (found,) = [found for found in result.report.errors if found.code == code]
    after = form.check(fixed(result, found), env).report
    assert tally(after.errors) <= tally(result.report.errors) - Counter([code])
