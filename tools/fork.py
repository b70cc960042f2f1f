#!/usr/bin/env python3
"""Maintains the fork. CONTRIBUTING.md explains each command."""

import argparse
import sys
from pathlib import Path

import proof
import series
import tree
from upstream import ForkError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    commands.add_parser("assemble", help="bring build/tree up to date").set_defaults(run=tree.assemble)
    refresh = commands.add_parser("refresh", help="write the edits in build/tree back to patches/")
    refresh.add_argument("topic", nargs="?", default=tree.FEATURES, help="the patch that uncommitted edits join")
    refresh.set_defaults(run=tree.refresh)
    commands.add_parser("unlink", help="show the files that our modules replace").set_defaults(run=tree.unlink)
    move = commands.add_parser("move", help="rebase the patches onto another upstream release")
    move.add_argument("version")
    move.set_defaults(run=tree.move)
    export = commands.add_parser("export", help="write the upstream pull requests")
    export.add_argument("out", type=Path)
    export.add_argument(
        "--package-only",
        dest="with_checkout_edits",
        action="store_false",
        help="leave out the edits to upstream's tests and docs, for a tree that has only the package",
    )
    export.set_defaults(run=series.print_table)
    commands.add_parser("prove", help="test each small pull request alone").set_defaults(run=proof.prove)
    arguments = vars(parser.parse_args())
    try:
        arguments.pop("run")(**arguments)
    except ForkError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
