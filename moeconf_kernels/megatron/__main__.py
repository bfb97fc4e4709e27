"""Run a Megatron script with the fused experts."""

import argparse
import runpy
import sys
from pathlib import Path

from moeconf_kernels.megatron import register_megatron


def main() -> None:
    parser = argparse.ArgumentParser("python -m moeconf_kernels.megatron", description=__doc__)
    parser.add_argument("script", type=Path, help="such as pretrain_gpt.py")
    parser.add_argument("arguments", nargs="*", default=[], help="the script's own")
    script = parser.parse_args(sys.argv[1:2]).script
    if not script.is_file():
        parser.error(f"there is no file {script}")
    # As under `python SCRIPT`. Megatron itself often lies beside the script.
    sys.argv = sys.argv[1:]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        register_megatron()
    except ImportError as error:
        parser.exit(1, f"{parser.prog}: {error}\n")
    runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    main()
