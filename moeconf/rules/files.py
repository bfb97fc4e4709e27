"""Findings that the file readers make."""

from moeconf.rules.declare import reported

UNREADABLE = reported(
    "FIL001",
    "unreadable_file",
    "A config must be a text file that exists and can be opened.",
    "Check the path, and save the file as UTF-8.",
)
BAD_SYNTAX = reported(
    "FIL002",
    "bad_syntax",
    "Text that does not parse has no meaning to check.",
    "Correct the syntax at or just before this place.",
)
NOT_A_CONFIG = reported(
    "FIL003",
    "not_a_config",
    "A config is one mapping of keys to values, or a list of Megatron's flags.",
    "Write one `key: value` a line, such as `num_layers: 32`.",
)
PAST_A_LIMIT = reported(
    "FIL004",
    "past_a_limit",
    "Size, nesting, aliases and interpolations are bounded, so that no file can exhaust memory.",
    "No real config comes near the limit: check that this is the file you meant.",
)
DUPLICATE_KEY = reported(
    "FIL005",
    "duplicate_key",
    "Most loaders keep the last of two equal keys in silence, so an edit to the first is lost.",
    "Remove one of the two.",
)
BAD_INTERPOLATION = reported(
    "FIL006",
    "bad_interpolation",
    "An interpolation must lead to a value: another key, or a variable that is set.",
    "Refer to a key of this file, or give the variable with --var NAME=VALUE.",
)
SHELL_SCRIPT = reported(
    "FIL007",
    "shell_script",
    "A script is checked by the Megatron job that it launches. Without one, nothing was checked.",
    "Check the script that starts the training itself, or paste its command into a file.",
)
SURPRISING_NUMBER = reported(
    "FIL009",
    "surprising_number",
    "YAML reads digits after a leading zero as octal, and digits around colons in base 60.",
    "Write the number in plain decimal.",
    severity="warning",
)
INCOMPLETE = reported(
    "FIL010",
    "incomplete_config",
    "A file that leaves settings to its trainer can be checked in part, but builds no config.",
    "Name the model's config.json with --model (model= in Python), or add values with --set.",
)
LEFT_TO_TRAINER = reported(
    "FIL011",
    "fails_unless_filled_in",
    "The file breaks a rule unless its trainer fills in a setting that the file leaves out.",
    "State the missing setting in the file, so that it can be checked.",
    origin="launch",
    severity="warning",
)
MISPLACED_SETTING = reported(
    "FIL020",
    "misplaced_setting",
    "A trainer looks for each setting in one place. Anywhere else it is dropped or refused.",
    "Move the key to where the trainer reads it.",
    origin="launch",
    severity="warning",
)
CANNOT_PLAN = reported(
    "PLN001",
    "cannot_plan",
    "A plan rests on the model's sizes, the sequence length, the global batch and the hardware.",
    "Give `moeconf plan` what the message names.",
)
BAD_OPTION = reported(
    "FIL030",
    "bad_option",
    "An option in a `# moeconf:` comment or a project file that is not understood would change "
    "the verdict in silence.",
    "Write the option as `moeconf validate --help` has it.",
)

OTHER_FAMILY = reported(
    "HFC001",
    "unsupported_model_family",
    "Gating, norms and biases follow from a model's family, so an unknown one cannot be mapped.",
    "Describe the model in a flat file instead.",
)
BAD_MODEL_KEY = reported(
    "HFC002",
    "bad_model_key",
    "A config.json must state the model's sizes, with values of the types that transformers takes.",
    "Compare the file with the one that was published with the model.",
)
NO_EQUIVALENT = reported(
    "HFC003",
    "no_megatron_equivalent",
    "Megatron's config has no field for this part of the model, so it describes a different one.",
    "Give Megatron a layer spec of your own that implements it.",
    origin="launch",
    severity="warning",
)

MISSPELT_SETTING = reported(
    "BRG002",
    "misspelt_setting",
    "A key that is nearly a field's name leaves that field as it was, or stops the trainer.",
    "Correct the key.",
    topic="spelling",
)
