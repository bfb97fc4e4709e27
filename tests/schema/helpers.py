"""The schema as jsonschema applies it, and random edits of configs."""

import functools
import json
import re
from collections import defaultdict
from pathlib import Path

from jsonschema import Draft7Validator

from moeconf import MoEConfig, json_schema
from moeconf.config.typecheck import Choice, ListOf, Mismatch
from moeconf.releases import DEFAULT
from moeconf.schema.fields import options

ROOT = Path(__file__).parents[2]
SCHEMA_FILE = ROOT / "schema" / "moeconf.schema.json"
FIELDS = DEFAULT.catalog(MoEConfig).fields
DENSE = {"num_layers": 8, "hidden_size": 1024, "num_attention_heads": 16}

_PLAIN_VALUES = [
    *(None, True, False, -1, 0, 1, 2, 3, 4, 6, 8, 9, 16, 24, 64, 1024, -0.5, 0.5, 1.0, 1.5),
    *("", "attn,mlp", "Et*4|t*4L", [], [0, 1] * 4, [1] * 8, [0] * 8, [2, 2], [0.1, 0.2], {}),
    *({"num_streams": 2}, {"std": 0.1}, {"cuda": "triton"}),
]


@functools.cache
def validator():
    return Draft7Validator(json_schema())


def flagged(config):
    """The code of each rule that the schema reports, or else the key at fault.

    The whole schema takes jsonschema 15 ms a config. So each rule is shown only the keys that it
    names, and its verdict on those is remembered.
    """
    errors = _without_rules().iter_errors(config)
    faults = {
        "CFG001" if e.schema_path[0] == "allOf" else [*e.path, e.validator][0] for e in errors
    }
    for code, names in _named_keys().items():
        if _breaks(code, json.dumps({name: config[name] for name in config if name in names})):
            faults.add(code)
    return faults


@functools.cache
def _without_rules():
    return Draft7Validator(validator().schema | {"allOf": validator().schema["allOf"][:1]})


@functools.cache
def _named_keys():
    return {
        code: set(re.findall(r'"(\w+)"', json.dumps(check.schema["allOf"])))
        for code, check in rule_validators().items()
    }


@functools.cache
def _breaks(code, text):
    return not rule_validators()[code].is_valid(json.loads(text))


@functools.cache
def rule_validators():
    """A validator for each exported rule alone, which is much quicker than the whole schema."""
    conditionals = defaultdict(list)
    for conditional in validator().schema["allOf"][1:]:
        conditionals[conditional["$comment"].split()[0]].append(conditional)
    shared = {"definitions": validator().schema["definitions"]}
    return {code: Draft7Validator({"allOf": own} | shared) for code, own in conditionals.items()}


@functools.cache
def valid_values(name):
    """Some values of every kind that pass a field's type check."""
    values = list(_PLAIN_VALUES)
    for option in options(FIELDS[name].shape):
        if isinstance(option, Choice):
            values += option.choices
        elif isinstance(option, ListOf) and isinstance(option.item, Choice):
            choices = option.item.choices
            values += [[choice] for choice in choices]
            values += [list(choices[start : start + 3]) for start in range(len(choices))]
    return [value for value in values if passes_type_check(name, value)]


def passes_type_check(name, value):
    try:
        FIELDS[name].shape.check(value)
    except Mismatch:
        return False
    return True


def edited(rng, config, names):
    """`config`, with up to three of `names` removed or given another well-typed value."""
    config = dict(config)
    for name in rng.choices(names, k=rng.randint(1, 3)):
        if rng.random() < 0.25 and not FIELDS[name].required:
            config.pop(name, None)
        else:
            config[name] = rng.choice(valid_values(name))
    return config
