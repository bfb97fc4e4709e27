"""Findings that the file readers make."""

from moeconf.diagnostics import Origin, Severity
from moeconf.rules.registry import Rule, register


def declare(
    code: str,
    name: str,
    reason: str,
    hint: str,
    origin: Origin = "schema",
    severity: Severity = "error",
) -> Rule:
    return register(Rule(code, name, origin, severity, reason, hint))


UNREADABLE = declare(
    "FIL001",
    "unreadable_file",
    "A config must be a text file that exists and can be opened.",
    "Check the path, and save the file as UTF-8.",
)
BAD_SYNTAX = declare(
    "FIL002",
    "bad_syntax",
    "Text that does not parse has no meaning to check.",
    "Correct the syntax at or just before this place.",
)
NOT_A_CONFIG = declare(
    "FIL003",
    "not_a_config",
    "A config is one mapping of keys to values, or a list of Megatron's flags.",
    "Write one `key: value` a line, such as `num_layers: 32`.",
)
PAST_A_LIMIT = declare(
    "FIL004",
    "past_a_limit",
    "Size, nesting, aliases and interpolations are bounded, so that no file can exhaust memory.",
    "No real config comes near the limit: check that this is the file you meant.",
)
DUPLICATE_KEY = declare(
    "FIL005",
    "duplicate_key",
    "Most loaders keep the last of two equal keys in silence, so an edit to the first is lost.",
    "Remove one of the two.",
)
BAD_INTERPOLATION = declare(
    "FIL006",
    "bad_interpolation",
    "An interpolation must lead to a value: another key, or a variable that is set.",
    "Refer to a key of this file, or give the variable with --var NAME=VALUE.",
)
SHELL_SCRIPT = declare(
    "FIL007",
    "shell_script",
    "Only running a script tells which flags it passes, and moeconf runs nothing.",
    "Pass its expanded flags instead: in the script, put "
    "`printf '%q ' \"${MODEL_ARGS[@]}\" | moeconf validate -` where torchrun is called.",
)
OTHER_TRAINER = declare(
    "FIL008",
    "unsupported_trainer",
    "NeMo-RL, verl and ms-swift nest and rename Megatron's settings, and have no reader yet.",
    "Copy its Megatron settings into a flat file, and check that with --model config.json.",
)
SURPRISING_NUMBER = declare(
    "FIL009",
    "surprising_number",
    "YAML reads digits after a leading zero as octal, and digits around colons in base 60.",
    "Write the number in plain decimal.",
    severity="warning",
)
INCOMPLETE = declare(
    "FIL010",
    "incomplete_config",
    "A file that leaves settings to its trainer can be checked in part, but builds no config.",
    "Name the model's config.json with --model (model= in Python), or add values with --set.",
)
LEFT_TO_TRAINER = declare(
    "FIL011",
    "fails_unless_filled_in",
    "The file breaks a rule unless its trainer fills in a setting that the file leaves out.",
    "State the missing setting in the file, so that it can be checked.",
    origin="launch",
    severity="warning",
)

OTHER_FAMILY = declare(
    "HFC001",
    "unsupported_model_family",
    "Gating, norms and biases follow from a model's family, so an unknown one cannot be mapped.",
    "Describe the model in a flat file instead.",
)
BAD_MODEL_KEY = declare(
    "HFC002",
    "bad_model_key",
    "A config.json must state the model's sizes, with values of the types that transformers takes.",
    "Compare the file with the one that was published with the model.",
)
NO_EQUIVALENT = declare(
    "HFC003",
    "no_megatron_equivalent",
    "Megatron's config has no field for this part of the model, so it describes a different one.",
    "Give Megatron a layer spec of your own that implements it.",
    origin="launch",
    severity="warning",
)

BAD_TRAINER_SETTING = declare(
    "LLF001",
    "bad_llamafactory_setting",
    "LlamaFactory checks its Megatron settings as it starts, and refuses keys that it lacks.",
    "Correct the setting.",
)
BAD_EXTRA_CONFIG = declare(
    "LLF002",
    "bad_extra_config",
    "extra_config is a JSON object, or the path of one, whose keys are paths into Bridge's config.",
    'Write it as \'{"model.moe_router_topk": 4, "train.train_iters": 100}\'.',
)

BAD_BRIDGE_SECTION = declare(
    "BRG001",
    "bad_bridge_section",
    "Megatron Bridge takes `model`, `train` and `comm_overlap` as mappings.",
    "Write one `key: value` a line below it, indented.",
)
MISSPELT_SETTING = declare(
    "BRG002",
    "misspelt_setting",
    "A key that is nearly a field's name leaves that field as it was, or stops the trainer.",
    "Correct the key.",
)
UNKNOWN_RECIPE = declare(
    "BRG003",
    "unknown_precision_recipe",
    "Megatron Bridge stops at a mixed-precision recipe that it has not registered.",
    "Name a recipe such as bf16_mixed or bf16_with_fp8_current_scaling_mixed.",
    origin="launch",
    severity="warning",
)
