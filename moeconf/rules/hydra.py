"""Findings about Hydra's `defaults:` and overrides, whichever trainer uses them."""

from moeconf.rules.declare import reported

BAD_DEFAULTS = reported(
    "HYD001",
    "bad_defaults",
    "`defaults` lists other configs, and none may lead back to itself. Hydra takes one option for "
    "each group, and lets only a group that is there be overridden or deleted.",
    "Write each entry as `- name` or `- group: option`.",
)
BAD_OVERRIDE = reported(
    "HYD002",
    "bad_override",
    "Hydra stops at an argument that is not `key=value`, `+key=value`, `++key=value` or `~key`. "
    "It also stops at a value that its grammar refuses, and at a sweep without --multirun.",
    "Remove any space around the `=`, and quote a value that has spaces in it.",
)
ABSENT_KEY = reported(
    "HYD003",
    "override_of_an_absent_key",
    "Hydra lets `key=value` change, and `~key` delete, only a key that the config has.",
    "Write `+key=value` to add it.",
    origin="launch",
    topic="spelling",
)
PRESENT_KEY = reported(
    "HYD004",
    "addition_of_a_present_key",
    "Hydra refuses `+key=value` where the key has a value other than null.",
    "Drop the `+`, or write `++`.",
    origin="launch",
    topic="spelling",
)
BAD_VALUE = reported(
    "HYD005",
    "bad_trainer_value",
    "A trainer's own setting from which Megatron's follow must have the type that it expects.",
    "Correct the value.",
)
