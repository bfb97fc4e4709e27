"""verl's own settings, for those who can do without them: a value that is lacking is no gap."""

from typing import Any

from moeconf.config.subject import Unknown
from moeconf.trainers.common.keys import Keys
from moeconf.trainers.verl.roles import ACTOR, REF, SFT, Role
from moeconf.trainers.verl.table import VERL


class Lookup:
    """Reading a value that is not to be had, or that is of the wrong kind, raises `Unknown`."""

    def __init__(self, keys: Keys) -> None:
        self.keys, self.version = keys, VERL.version(keys.file)

    def is_before(self, release: str) -> bool:
        """False where the version is not known."""
        return self.version is not None and self.version.is_before(release)

    def value(self, key: str, default: Any = None) -> Any:
        return self.keys.get(key, default=default, quiet=True)

    def switch(self, key: str, default: bool = False) -> bool:
        return bool(self.value(key, default))

    def count(self, key: str, default: int | None = None) -> int:
        value = self.value(key, default)
        if type(value) is not int or value < 1:
            raise Unknown(key)
        return value

    def size_of_job(self, field: str) -> int | None:
        """One of Megatron's fields, as it was read. None unless it is a count."""
        value = self.keys.reading.values.get(field)
        return value if type(value) is int and value > 0 else None

    def packing_key(self, role: Role) -> str:
        """The switch that packs a micro-batch. PPO took it from the engine's section before 0.8."""
        if role is not SFT and self.is_before("0.8"):
            return role.key("use_remove_padding")
        return f"{role.model}.use_remove_padding"

    def obstacle_to_fusing(self, role: Role) -> str | None:
        """The setting for which verl turns its fused loss off again, if there is one."""
        mtp, packing = f"{role.model}.mtp.enable", self.packing_key(role)
        if role is not REF and self.switch(mtp):
            return mtp
        return None if self.switch(packing, default=True) else packing

    def is_fused(self, role: Role) -> bool:
        return self.switch(f"{role.model}.use_fused_kernels") and not self.obstacle_to_fusing(role)

    def has_v1_trainer(self) -> bool:
        return not self.is_before("0.9") and self.switch("trainer.use_v1")

    def trains_with_entropy(self, role: Role) -> bool:
        if role is not ACTOR:
            return False
        section = role.section
        return self.switch(f"{section}.entropy_coeff") or self.switch(
            f"{section}.calculate_entropy"
        )

    def entropy_chunk(self, role: Role) -> int | None:
        """The tokens whose entropy is worked out at once. None for all of a micro-batch."""
        if not self.switch(role.key("entropy_from_logits_with_chunking")):
            return None
        return self.count(role.key("entropy_from_logits_chunk_size"))

    def entropy_chunk_in_training(self, role: Role) -> int | None:
        if self.is_before("0.9") or not self.trains_with_entropy(role) or self.is_fused(role):
            return None
        return self.entropy_chunk(role)
