"""Findings that `build_moe_layer` makes. They concern moeconf's layer, not a Megatron job."""

from moeconf.rules.registry import Rule, register

NOT_BUILT = register(
    Rule(
        "LAY001",
        "not_built",
        "launch",
        "error",
        reason="A setting that changes the layer's mathematics is never ignored. One that "
        "moeconf's layer does not implement stops the build.",
        hint="Turn the setting off to build the layer without it.",
    )
)
RANKS_DO_NOT_FIT = register(
    Rule(
        "LAY002",
        "ranks_do_not_fit",
        "launch",
        "error",
        reason="One copy of the layer's experts spreads over expert_model_parallel_size times "
        "expert_tensor_parallel_size processes, and each of them holds an equal share.",
        hint="Start a multiple of that many processes, or lower the two sizes.",
    )
)
NO_SUCH_LAYER = register(
    Rule(
        "LAY003",
        "no_such_layer",
        "launch",
        "error",
        reason="Only a layer that has experts can be built: the config needs num_moe_experts, "
        "and moe_layer_freq must mark that layer.",
        hint="Set num_moe_experts, and pick a layer that moe_layer_freq marks with 1.",
    )
)
SETTLED_FOR_TORCH = register(
    Rule(
        "LAY004",
        "settled_for_torch",
        "launch",
        "warning",
        reason="With moe_backend: auto, a layer on a GPU that cannot use the Triton kernels runs "
        "its experts one at a time.",
        hint="Set moe_grouped_gemm: true and install Triton, or ask for moe_backend: torch.",
    )
)
