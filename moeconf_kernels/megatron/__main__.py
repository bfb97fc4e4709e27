"""Run a Megatron script with the fused experts."""

import argparse
import runpy
import sys
from pathlib import Path

from moeconf_kernels.megatron import register_megatron


def main() -> None:
    parser = argparse.ArgumentParser("python -m moeconf_kernels.megatron", description=__doc__)
    parser.add_argument(
        "--grouped-order",
        action="store_true",
        help="give the sequential experts the grouped ones' order, to open the optimizer state "
        "that moeconf 0.2.0 saved",
    )
    parser.add_argument("script", type=Path, help="such as pretrain_gpt.py")
    parser.add_argument("arguments", nargs="*", default=[], help="the script's own")
    ours = 2 if sys.argv[1:2] == ["--grouped-order"] else 1
    options = parser.parse_args(sys.argv[1 : 1 + ours])
    if not options.script.is_file():
        parser.error(f"there is no file {options.script}")
    # As under `python SCRIPT`. Megatron itself often lies beside the script.
    sys.argv = sys.argv[ours:]
    sys.path.insert(0, str(options.script.resolve().parent))
    try:
        register_megatron(grouped_order=options.grouped_order)
    except ImportError as error:
        parser.exit(1, f"{parser.prog}: {error}\n")
    runpy.run_path(str(options.script), run_name="__main__")


if __name__ == "__main__":
    main()
