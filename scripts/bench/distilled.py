"""A distilled decoder beside exact attention, its untrained features, and a plain window with as large a state."""

import argparse
import dataclasses
import math
import warnings
from pathlib import Path
from statistics import fmean

import torch

import kattn
from bench.timing import heading, row
from kattn.conversion.plan import find_layers
from kattn.data.windows import spread, token_rows
from kattn.measuring import samples
from kattn.measuring.copies import exact_twin, twin
from kattn.measuring.recall import RecallProbe
from kattn.measuring.tasks import choose_task

_ROWS = ("exact", "distilled", "untrained", "window")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="distilled without LoRA, so that its weights are still the exact model's")
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--recall", type=int, default=20, help="numbers to plant")
    parser.add_argument("--only", nargs="*", choices=_ROWS, default=_ROWS)
    parser.add_argument("--also", nargs="+", default=[], metavar="DIR", help="other saved models, such as with LoRA")


@torch.no_grad()
def run(arguments: argparse.Namespace) -> None:
    model, tokenizer = samples.load_model(arguments.model), samples.load_tokenizer(arguments.model)
    method, dim = kattn.layer_status(model)[0].method, find_layers(model)[0].dim
    # A feature holds a value and two numbers; a token holds a key and a value.
    plain = kattn.Performer(0, window=method.window + math.ceil(method.features * (dim + 2) / (2 * dim)))
    with warnings.catch_warnings(action="ignore"):
        others = [kattn.convert(twin(model), other) for other in (dataclasses.replace(method, map="positive"), plain)]
    rivals = dict(zip(_ROWS, [exact_twin(model), model, *others]))
    rows = spread(token_rows(arguments.texts, tokenizer, arguments.length), arguments.rows)
    tasks = [choose_task(model, {"input_ids": torch.from_numpy(ids)[None]}, None) for ids in rows]
    probe = RecallProbe(torch.from_numpy(rows[0]), tokenizer, arguments.recall) if arguments.recall else None
    heading(f"{method} and {plain}", model.device, ["model", "perplexity", "recalled", "perplexity by row"])
    rivals |= {name: samples.load_model(name) for name in arguments.also}
    for name in (*arguments.only, *arguments.also):
        losses = [float(task.run(rivals[name])[1].mean()) for task in tasks]
        recalled = f"{int(probe.run(rivals[name]).sum())} of {arguments.recall}" if probe else ""
        row([name, f"{math.exp(fmean(losses)):.3f}", recalled, " ".join(f"{math.exp(x):.1f}" for x in losses)])
