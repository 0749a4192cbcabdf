"""The `kattn` command. Its modules import torch only once the arguments have parsed."""

import argparse
import io
import sys
from collections.abc import Sequence
from typing import NoReturn

from kattn.cli import convert, distill, generate, measure, predict, train

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="kattn", description="Approximate softmax attention, and measure what that costs.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (measure, convert, train, predict, generate, distill):
        command.add_parser(commands)
    arguments, extra = parser.parse_known_args(argv)
    if hasattr(arguments, "overrides"):  # argparse cannot take positionals on both sides of an option
        arguments.overrides = [*arguments.overrides, *(word for word in extra if not word.startswith("-"))]
        extra = [word for word in extra if word.startswith("-")]
    if extra:
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a label that the terminal cannot show must not stop a run
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments.run(arguments)
    except (ValueError, OSError) as error:
        return _fail(str(error))
    except (MemoryError, RuntimeError) as error:
        # torch's allocator for the CPU raises a plain RuntimeError.
        if isinstance(error, RuntimeError) and not any(sign in str(error) for sign in _OUT_OF_MEMORY):
            raise
        return _fail(f"out of memory; try a shorter length, a smaller batch or a smaller model. {error}")
    except KeyboardInterrupt:
        return 130
    return 0


def _fail(message: str) -> int:
    print(f"kattn: error: {' '.join(message.split())}", file=sys.stderr)
    return 1
