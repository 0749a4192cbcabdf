"""A converted decoder's time a token by length of context, over the stock model's on a short one."""

import argparse
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

import torch

from bench.timing import heading, row
from kattn.data.windows import token_rows
from kattn.measuring import samples
from kattn.measuring.copies import exact_twin
from kattn.measuring.reading import Reader, cache_bytes
from kattn.measuring.resources import clock

_TURN = 8  # tokens; the models take turns, so that a busy moment slows them alike


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a converted causal language model")
    parser.add_argument("text", type=Path)
    parser.add_argument(
        "--lengths", nargs="+", type=int, default=[256, 1024, 2048, 4096, 8192], help="at the last token"
    )
    parser.add_argument("--stock", nargs="+", type=int, default=[256, 1024], help="the stock model's lengths")
    parser.add_argument("--tokens", type=int, default=96, help="to time at each length")
    parser.add_argument("--cpu-time", action="store_true", help="in place of the wall clock, on a busy machine")
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--dtype", default="float32")


@torch.no_grad()
def run(arguments: argparse.Namespace) -> None:
    model = samples.load_model(arguments.model, device=arguments.device, dtype=arguments.dtype)
    lengths, count = {"stock": arguments.stock, "kattn": arguments.lengths}, arguments.tokens
    longest = max(*arguments.stock, *arguments.lengths)
    text = token_rows(arguments.text, samples.load_tokenizer(arguments.model), longest)[0].tolist()
    models = {"stock": exact_twin(model), "kattn": model}
    readers = {(name, n): Reader(models[name], text[: n - count]) for name in models for n in lengths[name]}
    now: Any = time.process_time if arguments.cpu_time else lambda: clock(arguments.device)
    times = defaultdict(list)
    for done in range(0, count, _TURN):
        for (name, n), reader in readers.items():
            for token in text[n - count : n][done : done + _TURN]:
                start = now()
                reader.feed([token], 1)
                times[name, n].append(now() - start)
    columns = ["model", "context", "ms a token", *(f"over stock at {n:,}" for n in arguments.stock), "cache MB"]
    heading(f"{arguments.model}, {arguments.dtype}", arguments.device, columns)
    for (name, n), reader in readers.items():
        ratios = [f"{median(times[name, n]) / median(times['stock', short]):.2f}" for short in arguments.stock]
        row([name, f"{n:,}", f"{1e3 * median(times[name, n]):.1f}", *ratios, f"{cache_bytes(reader.cache) / 1e6:.1f}"])
