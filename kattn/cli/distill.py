"""`kattn distill`."""

import argparse
from pathlib import Path
from typing import Any

from kattn.cli.common import COLUMN_HELP, DATASET_HELP, at_least, check_device, check_length
from kattn.data.files import matching_files
from kattn.data.sources import read_column, read_corpus

_OPTIONS = ("keep", "steps", "lora_steps", "length", "batch", "learning_rate", "precision", "test_rows", "seed")
_KEEP_HELP = "of the key heads, to leave every key; 0 gives a state of fixed size (default: 0.19, or 0 with --method)"


def add_parser(commands: Any) -> None:
    summary = "shrink a decoder's cache, or fit a Performer's features or Nystrom's landmarks to a pretrained model"
    parser = commands.add_parser("distill", help=summary, description=summary[0].upper() + summary[1:] + ".")
    parser.add_argument("model", metavar="MODEL", help="a text model, on the hub or in a folder")
    sources = parser.add_mutually_exclusive_group(required=True)
    sources.add_argument("--data", nargs="+", metavar="FILE", help="UTF-8 texts or tables, as paths or globs")
    sources.add_argument("--dataset", metavar="NAME[:CONFIG]", help=DATASET_HELP)
    parser.add_argument("--column", help=COLUMN_HELP)
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--resume", action="store_true", help="continue the run in DIR, if there is one")
    parser.add_argument(
        "--method", help="(default: window:keys=1024, or for an encoder performer:features=64,window=64)"
    )
    parser.add_argument("--keep", type=float, metavar="SHARE", help=_KEEP_HELP)
    parser.add_argument("--held-out", nargs="+", metavar="FILE", help="texts to report on (default: the data's end)")
    parser.add_argument("--test-rows", type=at_least(1), metavar="N", help="held-out rows to report on (default: 8)")
    parser.add_argument("--steps", type=at_least(0), metavar="N", help="that train the features (default: 300)")
    parser.add_argument("--lora-steps", type=at_least(0), metavar="N", help="that then add LoRA (default: 0)")
    parser.add_argument(
        "--length", type=at_least(2), metavar="N", help="tokens a row (default: up to 2,048, and 8,192 to find heads)"
    )
    parser.add_argument("--batch", type=at_least(1), metavar="N", help="rows a step (default: 1)")
    parser.add_argument("--learning-rate", type=float, metavar="RATE", help="of the features (default: 0.04)")
    parser.add_argument("--precision", choices=["fp32", "bf16"], help="of training (default: fp32)")
    parser.add_argument("--seed", type=at_least(0), metavar="N")
    parser.add_argument("--device", default="cpu", help="such as cuda (default: cpu)")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    def texts(patterns: list[str] | None) -> list[str]:
        return [read_corpus(path, column=arguments.column) for path in matching_files(patterns or [])]

    check_length(arguments.length)
    data: Any = texts(arguments.data)
    held_out = texts(arguments.held_out) or None
    check_device(arguments.device)

    import transformers

    from kattn.measuring import samples
    from kattn.train.distillation import distill

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    options = {name: value for name in _OPTIONS if (value := getattr(arguments, name)) is not None}
    if arguments.dataset:
        data = read_column(arguments.dataset, 50_000_000, split="train", column=arguments.column)
    report = distill(
        samples.load_model(arguments.model, device=arguments.device),
        data,
        arguments.method,
        held_out=held_out,
        tokenizer=samples.load_tokenizer(arguments.model),
        output=arguments.output,
        resume=arguments.resume,
        **options,
    )
    for name, figures in report.items():
        print(f"{name}:", ", ".join(f"{figure} {value:.5g}" for figure, value in figures.items()))
    if "perplexity" in report["after"] and "recalled" not in report["after"]:
        print("Recall was not measured, as the held-out rows hardly reach beyond the window; raise --length.")
    print(f"Load it with kattn.from_pretrained({str(arguments.output / 'model')!r}).")
