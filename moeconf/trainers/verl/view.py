"""verl's own settings of one job, as its rules read them."""

from typing import Any

from moeconf.config.declare import PositiveInt
from moeconf.trainers.common.versions import TrainerVersion
from moeconf.trainers.common.view import View, setting
from moeconf.trainers.verl.roles import SAMPLES, Role


class VerlView(View):
    scope = "verl"

    role: Role
    version: TrainerVersion | None
    """None where neither the user nor a checkout tells it."""
    is_launch: bool
    """It is a whole command. A file may still get more from one."""
    has_mtp: bool
    """The checkpoint has multi-token prediction layers."""
    actor_grid: dict[str, Any]
    """The actor's parallel sizes, as far as they are known."""

    use_mbridge: bool = setting("{role.engine}.use_mbridge")
    vanilla_mbridge: bool = setting("{role.engine}.vanilla_mbridge")
    mtp: bool = setting("{role.model}.mtp.enable")
    dynamic: bool = setting("{role.dynamic}")
    micro_batch: object = setting("{role.micro_batch}")
    train_batch_size: int = setting("{role.prompts}")
    ppo_mini_batch_size: PositiveInt = setting("{role.batch}")
    samples: PositiveInt = setting(SAMPLES)
