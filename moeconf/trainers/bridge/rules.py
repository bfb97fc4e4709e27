"""Findings about Megatron Bridge's files."""

from moeconf.rules.declare import reported

BAD_BRIDGE_SECTION = reported(
    "BRG001",
    "bad_bridge_section",
    "Megatron Bridge takes `model`, `train` and `comm_overlap` as mappings.",
    "Write one `key: value` a line below it, indented.",
)
UNKNOWN_RECIPE = reported(
    "BRG003",
    "unknown_precision_recipe",
    "Megatron Bridge stops at a mixed-precision recipe that it has not registered.",
    "Name a recipe such as bf16_mixed or bf16_with_fp8_current_scaling_mixed.",
    origin="launch",
)
NOT_IN_THIS_VERSION = reported(
    "BRG004",
    "not_in_this_bridge",
    "Megatron Bridge stops at a recipe, an option or a choice that it does not have. Another "
    "version of it, or your own copy, may have this one.",
    "Check the name against your checkout of Bridge.",
    origin="launch",
    severity="warning",
)
BAD_OPTION = reported(
    "BRG005",
    "bad_bridge_option",
    "Megatron Bridge's programs stop at an option whose value is missing or of the wrong type.",
    "Give the option a value of its type.",
)
