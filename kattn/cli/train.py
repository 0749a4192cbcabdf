"""`kattn train`."""

import argparse
from pathlib import Path
from typing import Any

_FIGURES = ("accuracy", "bits_per_byte", "bits_per_token", "baseline", "loss", "attention_error")


def add_parser(commands: Any) -> None:
    summary = "train a long-sequence model from a config"
    parser = commands.add_parser("train", help=summary, description=summary.capitalize() + ".")
    parser.add_argument(
        "config",
        type=Path,
        metavar="CONFIG",
        help="a TOML file, or a shipped one by name: smoke, classification, language, ...",
    )
    parser.add_argument("overrides", nargs="*", metavar="SECTION.KEY=VALUE", help="also method=SPELLING")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--resume", action="store_true", help="continue the run in DIR, if there is one")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    import transformers

    from kattn.train.config import load_config
    from kattn.train.run import train

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    metrics = train(load_config(arguments.config, arguments.overrides), arguments.output, resume=arguments.resume)
    if metrics is not None:
        shown = [name for name in _FIGURES if name in metrics]
        print(
            f"test, with the model of step {metrics['best_step']:,}:",
            ", ".join(f"{name} {metrics[name]:.4f}" for name in shown),
        )
        print(f"Load it with kattn.from_pretrained({str(arguments.output / 'model')!r}).")
