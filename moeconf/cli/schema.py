"""Print the JSON Schema of a flat config file, for editors."""

import argparse

from moeconf.cli.releases import add_release_option, chosen_release


def configure(parser: argparse.ArgumentParser) -> None:
    add_release_option(parser)
    parser.epilog = (
        "Save it, and name it in a config's first line: "
        "# yaml-language-server: $schema=moeconf.schema.json"
    )


def run(args: argparse.Namespace) -> int:
    from moeconf.schema import json_schema
    from moeconf.schema.text import as_text

    print(as_text(json_schema(chosen_release(args))))
    return 0
