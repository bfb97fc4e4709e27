"""Print what each case gives under one release, as lines of evidence/known-bugs.jsonl."""

import argparse
import fnmatch
import gc
import json
import sys
from importlib import metadata
from pathlib import Path

from torch.multiprocessing import ProcessRaisedException

from scripts.reproduce_bugs import bridge, cpu, engine
from scripts.reproduce_bugs.cases import CASES

_PACKAGES = {
    "megatron": "megatron-core",
    "engine": "transformer-engine",
    "bridge": "megatron-bridge",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m scripts.reproduce_bugs", description=__doc__)
    for name, package in _PACKAGES.items():
        parser.add_argument(name, type=Path, help=f"the unzipped wheel of {package}")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB", help="cases, by name")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    sys.path[:0] = [str(getattr(arguments, name)) for name in _PACKAGES]
    versions = {name: metadata.version(package) for name, package in _PACKAGES.items()}
    cpu.stand_in_for_cuda()
    engine.load()
    cpu.mend_megatron()
    bridge.load()
    from scripts.reproduce_bugs.compare import measure

    gc.freeze()  # or each forked rank would copy most of this process
    status = 0
    for name, case in CASES.items():
        if not any(fnmatch.fnmatch(name, pattern) for pattern in arguments.only):
            continue
        try:
            print(json.dumps({"case": name} | versions | measure(case)), flush=True)
        except ProcessRaisedException as failure:
            print(f"{name} did not run:{failure}", file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
