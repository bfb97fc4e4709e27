from typing import NamedTuple


class Launch(NamedTuple):
    flags: str
    gpus: int = 1
