"""Run a function in a process that has the real Hydra.

hydra-core needs an OmegaConf below 2.4, and moeconf is tested with the newest. So the Makefile
installs the pair into a folder of its own, which only such a process has on its path.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

FOLDER = Path(sys.prefix, "hydra")
NOT_INSTALLED = "hydra-core is not installed: run `make .venv/with-hydra`"

_ROOT = Path(__file__).parents[1]


def is_installed() -> bool:
    return (FOLDER / "hydra").is_dir()


def with_hydra(function: Callable[..., Any], *arguments: Any) -> Any:
    """The result of a module's top-level function, which imports Hydra in its body."""
    if not is_installed():
        raise SystemExit(NOT_INSTALLED)
    finished = subprocess.run(
        [sys.executable, "-m", "scripts.real_hydra"],
        input=pickle.dumps((function, arguments)),
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(FOLDER), str(_ROOT)])},
        check=True,
    )
    return pickle.loads(finished.stdout)


if __name__ == "__main__":
    answer, sys.stdout = sys.stdout.buffer, sys.stderr  # the function may print
    function, arguments = pickle.load(sys.stdin.buffer)
    pickle.dump(function(*arguments), answer)
