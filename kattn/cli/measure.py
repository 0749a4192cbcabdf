"""`kattn measure`."""

import argparse
import json
from pathlib import Path
from typing import Any

from kattn.cli import common

DEFAULT_MODEL = "answerdotai/ModernBERT-base"
_MOST_DOCUMENTS = 1000


def add_parser(commands: Any) -> None:
    summary = "measure error, time and memory against exact attention"
    parser = commands.add_parser("measure", help=summary, description=summary.capitalize() + ".")
    parser.add_argument("model", nargs="?", metavar="MODEL", help=f"a hub name or a folder (default: {DEFAULT_MODEL})")
    sources = common.add_sample_options(parser)
    sources.add_argument("--tensors", type=Path, metavar="FILE", help="safetensors with query, key and value; no model")
    parser.add_argument("--causal", action="store_true", help="with --tensors: causal attention")
    parser.add_argument("--method", action="extend", nargs="+", help=common.METHOD_HELP)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32", help="of the model")
    parser.add_argument("--seeds", type=common.at_least(1), default=3, metavar="N", help="draws of a random method")
    parser.add_argument(
        "--sweep", action="store_true", help="also other numbers of features and landmarks, and tolerances"
    )
    parser.add_argument(
        "--recall",
        type=common.at_least(1),
        nargs="?",
        const=20,
        default=0,
        metavar="N",
        help="plant N numbers and ask for them",
    )
    count = common.at_least(1)
    parser.add_argument("--documents", type=count, metavar="N", help="measure N successive stretches of the text")
    parser.add_argument(
        "--tasks",
        nargs="*",
        metavar="TASK",
        help="ask about a long context: needle, keys, values, identifiers, chain, words (default: all)",
    )
    parser.add_argument(
        "--task-lengths", type=count, nargs="+", metavar="N", help="of the tasks (default: --length and half of it)"
    )
    parser.add_argument("--contexts", type=count, default=1, metavar="N", help="for each task at each length")
    parser.add_argument(
        "--decode", type=count, nargs="?", const=512, default=0, metavar="N", help="KL over N decoded tokens (512)"
    )
    parser.add_argument("--layers", action="store_true", help="also print each layer")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every figure, by layer and head")
    parser.add_argument(
        "--plots", type=Path, metavar="DIR", help="write plots of error by size, time and head, and of tasks"
    )
    common.add_backend_option(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    _check(arguments)
    from rich.console import Console

    from kattn.backends import backend
    from kattn.methods.spelling import parse_method

    methods = arguments.method and [parse_method(spelling) for spelling in arguments.method]
    with backend(arguments.backend), common.progress() as progress:
        from kattn.measuring import tables
        from kattn.measuring.measurement import measure, measure_tensors

        options = {"seeds": arguments.seeds, "sweep": arguments.sweep}
        if arguments.tensors:
            from kattn.data.files import read_tensors

            common.check_device(arguments.device)
            tensors = read_tensors(arguments.tensors, arguments.device)
            report = measure_tensors(**tensors, methods=methods, is_causal=arguments.causal, **options)
        else:
            arguments.model = arguments.model or DEFAULT_MODEL
            model, inputs = common.load_model_and_samples(arguments, arguments.documents or 1, arguments.dtype)
            options |= {name: getattr(arguments, name) for name in ("recall", "task_lengths", "contexts", "decode")}
            options["tasks"] = arguments.tasks or arguments.tasks is not None
            report = measure(model, inputs, methods, progress=progress, **options)
            tokens = inputs[0]["input_ids"].shape[1] if "input_ids" in inputs[0] else None
            if arguments.length and tokens and tokens < arguments.length:
                each = " for each document" * (len(inputs) > 1)
                report.notes.append(f"the text has only {tokens:,} of the {arguments.length:,} tokens asked for{each}")
    console = Console()
    if arguments.layers:
        console.print(tables.by_layer(report))
    try:
        if arguments.json:
            report.save_json(arguments.json)
        if arguments.plots:
            print("plots:", *report.save_plots(arguments.plots))
    finally:  # the verdict comes last, and a file that cannot be written must not cost it
        console.print(report)


def _check(arguments: argparse.Namespace) -> None:
    """Refuse now what would otherwise fail after minutes of measuring."""
    from kattn.checks import require_integer
    from kattn.measuring.questions import task_names

    common.check_length(arguments.length)
    has_tasks = arguments.tasks is not None
    for_models = (arguments.model, arguments.length, arguments.documents, arguments.recall, has_tasks, arguments.decode)
    if arguments.tensors and any(for_models):
        raise ValueError("--tensors takes no MODEL, --length, --documents, --recall, --tasks or --decode")
    if not has_tasks and (arguments.task_lengths or arguments.contexts != 1):
        raise ValueError("--task-lengths and --contexts go with --tasks")
    task_names(arguments.tasks or ())
    require_integer("--documents", arguments.documents or 1, 1, _MOST_DOCUMENTS)
    if arguments.causal and not arguments.tensors:
        raise ValueError("--causal goes with --tensors; a model knows whether it is causal")
    if arguments.documents and (arguments.image or arguments.audio):
        raise ValueError("--documents is for text; repeat --image or --audio for each file")
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        raise ValueError(f"cannot write {arguments.json}: it is a folder, or its folder does not exist")
    if arguments.json and _holds_other_data(arguments.json):
        raise ValueError(f"--json would overwrite {arguments.json}, which is not an earlier report")
    if arguments.plots and arguments.plots.is_file():
        raise ValueError(f"cannot write plots into {arguments.plots}: it is a file")


def _holds_other_data(path: Path) -> bool:
    if not path.is_file() or path.stat().st_size == 0:
        return False
    with path.open("rb") as file:
        if not file.read(64).lstrip().startswith(b"{"):  # spares reading a file of weights
            return True
    try:
        return not {"format", "subject", "layers", "summaries"} <= json.loads(path.read_bytes()).keys()
    except ValueError:
        return True
