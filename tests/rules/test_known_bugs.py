"""The warnings about known bugs, against what real Megatron gave in scripts/reproduce_bugs."""

from types import SimpleNamespace

import pytest

from moeconf import Environment, MoEConfig, validate
from moeconf.config.subject import Subject
from moeconf.config.versions import MINORS
from moeconf.engine import Job, Target, evaluate
from moeconf.model.trainer_stack import ADAPTERS, MASKS_PADDING, Adapters
from moeconf.releases import release
from moeconf.rules import all_rules
from moeconf.rules.bugs.declare import EVIDENCE
from moeconf.rules.declare import KNOWN_BUG, ONLY_THE_NORM
from moeconf.rules.reference import examples
from scripts.evidence import rows_of
from scripts.known_bugs_page import PAGE, RECORD, updated_page
from scripts.reproduce_bugs.cases import CASES, avoided

BUGS = {code: rule for code, rule in all_rules().items() if KNOWN_BUG in rule.tags}
ROWS = rows_of(RECORD)
FLAGS = SimpleNamespace(megatron_fsdp_version=1, reuse_grad_buf_for_mxfp8_param_ag=False)
"""The cases train as Megatron's own loop does, so they stand for command lines."""
ONLY_OF_THE_NORM = {code for code, rule in BUGS.items() if ONLY_THE_NORM in rule.tags}


def bugs_found(row):
    case = CASES[row["case"]]
    values, views = dict(case.values), {"flags": FLAGS}
    if case.masks_padding:
        views[MASKS_PADDING] = True
    if case.lora:
        sharing = "both" if case.lora.get("share_expert_adapters", True) else "none"
        values |= {"finetuning_type": "lora", "lora_expert_sharing": sharing}
        views[ADAPTERS] = Adapters(
            case.lora["target_modules"],
            in_bridges_loop=case.in_bridges_loop,
        )
    versions = {
        "megatron-core": row["megatron"],
        "transformer-engine": row["engine"],
        "megatron-bridge": row["bridge"],
    }
    env, judged_by = Environment(case.gpus, versions=versions), release(row["megatron"])
    resolved = evaluate(Job(MoEConfig, values), judged_by, Target(env), rules=False).values
    job = Subject.to_derive(resolved, env, release=judged_by.minor, mla=False, views=views)
    scopes = {"transformer", *views}
    rules = (rule for rule in BUGS.values() if judged_by.minor in rule.span)
    return {rule.code for rule in rules if rule.scope in scopes and list(rule.check(job))}


def rows_of_case(name):
    return [row for row in ROWS if row["case"] == name]


@pytest.mark.parametrize("name", CASES)
def test_a_job_is_warned_about_exactly_where_it_trained_wrongly(name):
    case = CASES[name]
    assert rows_of_case(name), "it has not been recorded"
    for row in rows_of_case(name):
        found = bugs_found(row)
        if case.has_wrong_update(row):
            assert found - ONLY_OF_THE_NORM, row
        else:
            assert bool(found) == case.has_wrong_norm(row), (found, row)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.shows])
def test_a_bug_shows_in_its_case_and_not_on_the_way_out(name):
    case = CASES[name]
    affected = [row for row in rows_of_case(name) if case.shows in bugs_found(row)]
    assert affected
    releases = {row["megatron"] for row in affected}
    for row in rows_of_case(avoided(name)):
        if row["megatron"] in releases:
            assert not case.has_wrong_update(row), row
            assert not case.has_wrong_norm(row), row


@pytest.mark.parametrize("code", [code for code, rule in BUGS.items() if examples(rule)])
def test_a_job_that_only_evaluates_meets_no_bug(code):
    rule = BUGS[code]
    failing, _ = examples(rule)
    report = validate(failing | {"forward_only": True}, env=Environment(**rule.env or {}))
    assert code not in [found.code for found in report.diagnostics]


@pytest.mark.parametrize("code", [code for code, rule in BUGS.items() if rule.scope != ADAPTERS])
def test_the_source_is_cited_in_each_release_with_the_bug_and_in_the_next(code):
    affected = BUGS[code].span.minors
    first = MINORS.index(affected[0])
    assert list(EVIDENCE[code].lines) == MINORS[first : first + len(affected) + 1]


def test_the_page_is_current():
    assert PAGE.read_text("utf-8") == updated_page()
