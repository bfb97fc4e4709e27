"""The names of verl's own configs."""

CONFIG_NAMES = frozenset(
    f"{kind}{engine}_trainer"
    for kind in ("ppo", "fully_async_ppo", "one_step_off_ppo", "dapo")
    for engine in ("", "_megatron")
) | {"sft_trainer_engine"}
"""moeconf knows their defaults without their files."""
