"""Trained ListOps models on further rows. The published 2,000 cannot tell accuracies two points apart."""

import argparse
from pathlib import Path

import kattn
from bench.timing import heading, row
from kattn.data.examples import trivial_accuracy
from kattn.data.listops import ListOps
from kattn.train.evaluation import evaluate


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="DIR", help="of the task at its default sizes")
    parser.add_argument("--rows", type=int, default=10_000)


def run(arguments: argparse.Namespace) -> None:
    task = ListOps()
    seen = task.train_rows + 2 * task.test_rows
    # The generator's order is fixed and has no repeats, so no run has met these.
    rows = ListOps(train_rows=seen + arguments.rows, test_rows=1).load().splits["train"]
    splits = {"train": rows[range(task.train_rows)], "test": rows[range(seen, len(rows))]}
    models = {path.name: kattn.from_pretrained(path / "model") for path in arguments.runs}
    heading(f"{arguments.rows:,} further rows", next(iter(models.values())).device, ["run", "accuracy"])
    row(["baseline", f"{trivial_accuracy(splits):.2%}"])
    for name, model in models.items():
        row([name, f"{evaluate(model, splits['test'], 32)['accuracy']:.2%}"])
