"""Write a trainer's table from a checkout or an unzipped wheel, or compare the two."""

import argparse
import importlib.metadata
import json
import pkgutil
import sys
from pathlib import Path

import moeconf.trainers
from moeconf.trainers.common.tables import TABLE_FILE, Table, read_releases, read_table
from scripts.trainer_tables import storage

PACKAGES = Path(moeconf.trainers.__file__).parent


def trainer_names() -> list[str]:
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    return [module.name for module in modules if (PACKAGES / module.name).is_dir()]


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m scripts.trainer_tables", description=__doc__)
    parser.add_argument("trainer", choices=trainer_names())
    parser.add_argument("path", type=Path, help="a checkout, or an unzipped wheel")
    parser.add_argument("--version", help="a checkout's commit; a wheel knows its own version")
    modes = parser.add_mutually_exclusive_group()
    for flag, meaning in {
        "--diff": "print how it differs from the version that the reader follows",
        "--check": "fail if it differs from what is recorded for its own version",
        "--release": "record it as a further release; the reader follows the same one as before",
    }.items():
        modes.add_argument(flag, action="store_true", help=meaning)
    arguments = parser.parse_args(argv)
    if not arguments.path.is_dir():
        parser.error(f"{arguments.path} is no folder")
    if arguments.version is None:
        wheels = list(importlib.metadata.distributions(path=[str(arguments.path)]))
        if len(wheels) != 1:
            parser.error(f"{arguments.path} is not one unzipped wheel, so give its --version")
        arguments.version = wheels[0].version
    return arguments


def main(argv: list[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    folder = PACKAGES / arguments.trainer
    generator = importlib.import_module(f"scripts.trainer_tables.{arguments.trainer}")
    version = arguments.version
    found = Table(version, json.loads(json.dumps(generator.extract(arguments.path.resolve()))))
    releases = read_releases(str(folder))

    if not (arguments.diff or arguments.check or arguments.release):
        releases.pop(version, None)
        storage.write(folder, found, releases)
        print(f"wrote {folder / TABLE_FILE} from {version}")
        return 0

    followed = read_table(str(folder))
    if arguments.release:
        storage.write(folder, followed, releases | {version: found.sections})
        print(f"recorded {arguments.trainer} {version}")
        return 0

    recorded = followed
    if arguments.check and version in releases:
        recorded = Table(version, releases[version])
    lines = list(storage.changes(recorded.sections, found.sections))
    print(*lines, f"{len(lines)} rows differ from {recorded.version} to {version}", sep="\n")
    return 1 if arguments.check and lines else 0


if __name__ == "__main__":
    sys.exit(main())
