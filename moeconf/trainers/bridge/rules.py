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
