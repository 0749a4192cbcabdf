"""What the commands share: the options that name a sample, and progress."""

import argparse
import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from kattn.data import files, sources

METHOD_HELP = "exact, refined, performer, nystrom, linformer or reformer, with options as in performer:features=512"
DATASET_HELP = "a table, or a text data set on the hub or in a folder"
COLUMN_HELP = "of a table or data set (default: its text column)"


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return integer


def add_sample_options(parser: argparse.ArgumentParser) -> Any:
    """Returns the group of sources, of which only one may be given."""
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--text", type=Path, metavar="FILE", help="a UTF-8 text, or a table")
    group.add_argument("--image", type=Path, metavar="FILE", action="append", help="an image")
    group.add_argument("--audio", type=Path, metavar="FILE", action="append", help="a sound")
    group.add_argument("--dataset", metavar="NAME[:CONFIG]", help=DATASET_HELP)
    parser.add_argument("--split", help="of the data set (default: test, validation or train)")
    parser.add_argument("--column", help=COLUMN_HELP)
    parser.add_argument(
        "--length", type=at_least(2), metavar="N", help="tokens or image patches (default: the model's own)"
    )
    parser.add_argument("--device", default="cpu", help="such as cuda (default: cpu)")
    return group


def add_backend_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", default="auto", help="the kernels: auto, torch, numba, triton or flex")


def check_length(length: int | None) -> None:
    """Before anything heavy is imported or read."""
    from kattn.checks import require_integer
    from kattn.data.settings import MOST_LENGTH

    if length is not None:
        require_integer("--length", length, 2, MOST_LENGTH)


def check_device(name: str) -> None:
    import torch

    try:
        torch.zeros(1, device=name)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use device {name!r}: {str(error).splitlines()[0]}") from None


def load_model_and_samples(arguments: argparse.Namespace, count: int, dtype: str) -> tuple[Any, list[dict[str, Any]]]:
    """The model, and `count` windows of a text or each of the images or sounds. Cheap checks come first."""
    from kattn.measuring import samples

    name, length = arguments.model, arguments.length
    check_device(arguments.device)
    most = count * samples.CHARACTERS_PER_TOKEN * (length or samples.DEFAULT_LENGTH)
    text = sources.read_corpus(arguments.text, most, arguments.column) if arguments.text else None
    images = [files.read_image(path) for path in arguments.image or []]
    config = samples.load_config(name)
    kind, given = samples.input_kind(config), "image" if images else "audio" if arguments.audio else "text"
    if kind != given:
        raise ValueError(f"{name} takes {kind}: give it --{kind} FILE")
    inputs = []
    if kind == "text":
        length = samples.text_length(config, length)
        if arguments.dataset:
            text = sources.read_column(arguments.dataset, most, split=arguments.split, column=arguments.column)
        inputs = samples.text_windows(samples.load_tokenizer(name), text or files.builtin_text()[:most], length, count)
    elif kind == "audio":
        if length is not None:
            raise ValueError("--length does not apply to audio")
        inputs = [samples.audio_inputs(name, path) for path in arguments.audio]
    model = samples.load_model(name, device=arguments.device, dtype=dtype)
    return model, inputs or [samples.image_inputs(name, model, image, length) for image in images]


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """A status line on a terminal's standard error. Silences transformers' own bars and notices."""
    import transformers
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    transformers.logging.set_verbosity_error()
    console = Console(stderr=True)
    if not console.is_terminal:
        transformers.logging.disable_progress_bar()
    columns = (SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Progress(
        *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("loading")
        yield lambda text: bar.update(task, description=text)
