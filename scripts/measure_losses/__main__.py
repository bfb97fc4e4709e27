"""Print the memory of a trainer's loss functions, as the lines of evidence/losses-TRAINER.jsonl."""

import argparse
import fnmatch
import importlib
import itertools
import json
import pkgutil
import sys
import traceback
from pathlib import Path

import torch

from scripts.measure_losses.meter import HIDDEN, Case, measure, random_head


def trainer_names() -> list[str]:
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    return [module.name for module in modules if module.name not in ("__main__", "meter")]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m scripts.measure_losses", description=__doc__)
    parser.add_argument("trainer", choices=trainer_names())
    parser.add_argument("checkout", type=Path, help="the trainer's source")
    parser.add_argument("megatron", type=Path, help="the folder that holds megatron/core")
    parser.add_argument("--only", default="*", metavar="GLOB", help="the cases to run, by name")
    parser.add_argument("--tokens", type=int, nargs="+", default=[2048, 4096])
    parser.add_argument("--vocabularies", type=int, nargs="+", default=[32768, 151936])
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    return parser.parse_args()


def report(case: Case, tokens: int, vocabulary: int, device: str) -> None:
    head = random_head(tokens, vocabulary, device)
    measure(case, head)  # compiles and tunes
    usage = measure(case, head)
    row = {
        "case": case.name,
        "trains": case.trains,
        "settings": case.settings,
        "tokens": tokens,
        "vocabulary": vocabulary,
        "hidden": HIDDEN,
        "kept_bytes": usage.left,
        "peak_bytes": usage.peak,
        "device": torch.cuda.get_device_name() if device == "cuda" else device,
        "torch": torch.__version__,
    }
    print(json.dumps(row), flush=True)


def main() -> int:
    arguments = parse_arguments()
    module = importlib.import_module(f"scripts.measure_losses.{arguments.trainer}")
    shapes = list(itertools.product(arguments.tokens, arguments.vocabularies))
    failed = []
    for case in module.cases(arguments.checkout.resolve(), arguments.megatron.resolve()):
        if not fnmatch.fnmatch(case.name, arguments.only):
            continue
        try:
            for tokens, vocabulary in shapes:
                report(case, tokens, vocabulary, arguments.device)
        except Exception:  # one kernel that does not run here should not cost the other figures
            traceback.print_exc()
            failed.append(case.name)
        torch.cuda.empty_cache()
    if failed:
        print(f"could not run: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
