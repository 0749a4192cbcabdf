"""`kattn convert`."""

import argparse
import sys
import warnings
from pathlib import Path
from typing import Any

from kattn.cli import common
from kattn.data.companions import copy_companions, find_companions
from kattn.data.outputs import model_folder


def add_parser(commands: Any) -> None:
    summary = "replace a model's attention and save it"
    parser = commands.add_parser("convert", help=summary, description=summary.capitalize() + ".")
    parser.add_argument("model", metavar="MODEL", help="a hub name or a folder")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--method", help=common.METHOD_HELP + " (default: refined)")
    parser.add_argument(
        "--layer",
        nargs=2,
        action="append",
        default=[],
        metavar=("PATTERN", "METHOD"),
        help="another method for the layers whose path matches",
    )
    parser.add_argument(
        "--max-error",
        type=float,
        metavar="E",
        help="calibrate refined to this error on the sample; give --image or --audio at least twice",
    )
    common.add_sample_options(parser)
    common.add_backend_option(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    _check(arguments)
    from kattn.backends import backend

    with backend(arguments.backend), model_folder(arguments.output) as folder:
        _convert(arguments, folder)
    print(f"Saved. Load it with kattn.from_pretrained({str(arguments.output)!r}).")


def _convert(arguments: argparse.Namespace, folder: Path) -> None:
    from rich.console import Console

    from kattn.methods.spelling import parse_method

    # The first matching pattern wins, so the general method comes last.
    methods = {pattern: parse_method(spelling) for pattern, spelling in arguments.layer}
    methods.setdefault("*", parse_method(arguments.method or "refined"))
    with common.progress() as progress, warnings.catch_warnings(record=True) as notices:
        from kattn.conversion.plan import convert, layer_status, summary
        from kattn.measuring import samples, tables
        from kattn.measuring.calibration import calibrate

        rows: list[tuple[Any, Any]]
        if arguments.max_error is None:
            model = convert(samples.load_model(arguments.model, dtype="auto"), methods)
            headers, rows = [], [(status, ()) for status in layer_status(model)]
        else:
            model, inputs = common.load_model_and_samples(arguments, 2, "auto")
            results = calibrate(model, inputs, arguments.max_error, progress=progress)
            headers, rows = ["tuned\nerror", "checked\nerror"], [(status, errors) for status, *errors in results]
        progress("saving")
        model.save_pretrained(folder)
        copy_companions(find_companions(arguments.model, arguments.output), folder)
    cells = [
        [
            s.path,
            f"exact: {s.reason}" if s.reason else str(s.method),
            *("" if e is None else f"{e:.3f}" for e in errors),
        ]
        for s, errors in rows
    ]
    Console().print(tables.table(arguments.model, ["layer", "method", *headers], cells, left=2))
    print(summary(model))
    for notice in notices:
        print(f"kattn: {notice.message}", file=sys.stderr)


def _check(arguments: argparse.Namespace) -> None:
    common.check_length(arguments.length)
    has_sample = any((arguments.text, arguments.image, arguments.audio, arguments.dataset))
    if has_sample != (arguments.max_error is not None):
        raise ValueError("--max-error and a sample (--text, --image, --audio or --dataset) go together")
    if has_sample and (arguments.method or arguments.layer):
        raise ValueError("--max-error chooses each layer's method, so it takes no --method or --layer")
