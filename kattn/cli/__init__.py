"""The `kattn` command. Its modules import torch only once the arguments have parsed."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from kattn.cli import convert, distill, measure, train


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="kattn", description="Approximate softmax attention, and measure what that costs.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (measure, convert, train, distill):
        command.add_parser(commands)
    arguments, extra = parser.parse_known_args(argv)
    if hasattr(arguments, "overrides"):  # argparse cannot take positionals on both sides of an option
        arguments.overrides = [*arguments.overrides, *(word for word in extra if not word.startswith("-"))]
        extra = [word for word in extra if word.startswith("-")]
    if extra:
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    try:
        arguments.run(arguments)
    except (ValueError, OSError) as error:
        print(f"kattn: error: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
