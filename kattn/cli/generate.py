"""`kattn generate`."""

import argparse
from pathlib import Path
from typing import Any

from kattn.cli.common import at_least, check_device


def add_parser(commands: Any) -> None:
    summary = "continue a text with a trained language model"
    parser = commands.add_parser("generate", help=summary, description=summary.capitalize() + ".")
    parser.add_argument("folder", type=Path, metavar="RUN", help="what kattn train wrote, or a saved language model")
    parser.add_argument("--prompt", required=True, metavar="TEXT")
    parser.add_argument("--tokens", type=at_least(1), metavar="N", help="to add (default: 200, or as many as fit)")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest token (default: 0.8)")
    parser.add_argument("--seed", type=at_least(0), default=0, metavar="N")
    parser.add_argument("--device", default="cpu", help="such as cuda (default: cpu)")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    check_device(arguments.device)

    import transformers

    from kattn.train.prediction import generate

    transformers.logging.disable_progress_bar()
    options = {name: getattr(arguments, name) for name in ("tokens", "temperature", "seed", "device")}
    print(generate(arguments.folder, arguments.prompt, **options))
