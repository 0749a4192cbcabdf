"""A language model after a cache: the stock one, and its conversions to Exact and to Refined."""

import argparse
import copy
import functools
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

import kattn
from bench.activations import load
from bench.timing import heading, row
from kattn.measuring.copies import twin
from kattn.measuring.resources import timed
from kattn.models.cache import find_cache

CPU = torch.device("cpu")
_SHORT, _TURN, _TOKENS = 200, 200, 40


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--length", type=int, default=8000, help="past the model's own, RoPE is scaled")
    parser.add_argument("--pieces", nargs="*", type=int, default=[1024, 200], help="sizes to cut the prompt into")
    parser.add_argument("--decode-only", action="store_true", help="fill every cache from Refined's, to save time")


def _feed(model: Any, name: str, ids: Tensor, cache: Any, piece: int) -> None:
    for part in ids.split(piece, 1):
        model(part, **{name: cache}, use_cache=True, logits_to_keep=1)


def _bytes(cache: Any) -> int:
    return sum(x.state.nbytes if hasattr(x, "state") else x.keys.nbytes + x.values.nbytes for x in cache.layers)


@torch.no_grad()
def run(arguments: argparse.Namespace) -> None:
    length = arguments.length
    stock, inputs = load(arguments.model, arguments.text, None, length + _TURN)
    ids = inputs["input_ids"]
    name = next(name for name, x in stock(ids[:, :2], use_cache=True).items() if find_cache([x]) is not None)
    models = {"stock": stock, "exact": kattn.convert(twin(stock), "exact"), "refined": kattn.convert(twin(stock))}
    _feed(models["refined"], name, ids[:, :1300], DynamicCache(), 1300)  # loads the kernels

    def seconds(label: str, tokens: slice, cache: Any, piece: int) -> float:
        return timed(functools.partial(_feed, models[label], name, ids[:, tokens], cache, piece), CPU, at_least=0)[1]

    def report(task: str, found: dict[str, float], unit: str) -> None:
        ratios = [f"{found[label]:.3g} {unit}, {found['stock'] / found[label]:.2f}×" for label in ("exact", "refined")]
        row([task, f"{found['stock']:.3g} {unit}", *ratios])

    heading(f"{arguments.model}, float32", CPU, ["task", *models])
    caches = {label: DynamicCache() for label in models}
    if arguments.decode_only:
        seconds("refined", slice(length), caches["refined"], 4096)
        caches |= {label: copy.deepcopy(caches["refined"]) for label in ("stock", "exact")}
    else:
        report(f"a prompt of {length:,}", {x: seconds(x, slice(length), caches[x], length) for x in models}, "s")
        for piece in arguments.pieces:
            report(
                f"in pieces of {piece:,}", {x: seconds(x, slice(length), DynamicCache(), piece) for x in models}, "s"
            )
        turn = slice(length, length + _TURN)
        found = {x: min(seconds(x, turn, copy.deepcopy(caches[x]), _TURN) for _ in range(3)) for x in models}
        report(f"a turn of {_TURN} after it", found, "s")
        report("its cache", {label: _bytes(cache) / 1e6 for label, cache in caches.items()}, "MB")

    short = {label: DynamicCache() for label in models}
    for label, cache in short.items():
        seconds(label, slice(_SHORT), cache, _SHORT)
    # The models take turns, ten tokens at a time, so that a busy moment slows them alike.
    contexts, times = {_SHORT: short, length: caches}, {}
    for step in range(0, _TOKENS, 10):
        for start, each in contexts.items():
            for label, cache in each.items():
                found = [seconds(label, slice(n, n + 1), cache, 1) for n in range(start + step, start + step + 10)]
                times.setdefault((start, label), []).extend(found)
    for start in contexts:
        report(f"a token after {start:,}", {label: 1e3 * median(times[start, label]) for label in models}, "ms")
