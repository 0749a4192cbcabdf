"""`generate` from a Performer's state, beside the stock model's from its cache, by length of context."""

import argparse
import copy
import functools
from typing import Any

import torch
from transformers import DynamicCache

import kattn
from bench.timing import heading, race, row
from kattn.measuring import samples
from kattn.measuring.copies import exact_twin
from kattn.models.cache import find_cache

_TOKENS, _PROMPT = 16, 1024


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a causal language model, converted or not")
    parser.add_argument("--lengths", nargs="+", type=int, default=[1024, 8192, 65_536])
    parser.add_argument("--longest-stock", type=int, default=8192)
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--patience", type=float, default=5.0, help="seconds to spend on each timing")


def _context(model: Any, length: int) -> tuple[str, Any]:
    """A cache of `length` tokens, and its argument's name. The prompt's is stretched: contents do not affect speed."""
    out = model(torch.randint(100, (1, _PROMPT), device=model.device), logits_to_keep=1)
    name, cache = next(item for item in out.items() if find_cache(item) is not None)
    for layer in cache.layers:
        if hasattr(layer, "state"):
            layer.length = layer.state.length = length
        else:
            layer.keys, layer.values = (x.repeat(1, 1, length // _PROMPT, 1) for x in (layer.keys, layer.values))
    return name, cache


def _generate(model: Any, length: int, name: str, cache: DynamicCache) -> None:
    cache = copy.copy(cache)
    cache.layers = [copy.copy(layer) for layer in cache.layers]
    for layer in cache.layers:
        vars(layer).update({"state": copy.copy(layer.state)} if hasattr(layer, "state") else {})
    ids = torch.ones(1, length + 1, dtype=torch.long, device=model.device)
    options = {"max_new_tokens": _TOKENS, "min_new_tokens": _TOKENS, "pad_token_id": 0, name: cache}
    model.generate(ids, attention_mask=torch.ones_like(ids), **options)


@torch.no_grad()
def run(arguments: argparse.Namespace) -> None:
    model = samples.load_model(arguments.model, device=arguments.device, dtype=arguments.dtype)
    if kattn.layer_status(model)[0].reason == "not converted":
        kattn.convert(model, "performer:features=64,window=256,map=learned")
    runners, sizes = {}, {}
    for length in (n // _PROMPT * _PROMPT for n in arguments.lengths):
        rivals = {"kattn": model} | ({"stock": exact_twin(model)} if length <= arguments.longest_stock else {})
        for label, rival in rivals.items():
            name, cache = _context(rival, length)
            runners[label, length] = functools.partial(_generate, rival, length, name, cache)
            sizes[label, length] = sum(
                x.state.nbytes if hasattr(x, "state") else x.keys.nbytes + x.values.nbytes for x in cache.layers
            )
    seconds = race(runners, arguments.device, arguments.patience)
    columns = ["context", "ms a token", "vs stock", "state MB", "stock cache MB"]
    heading(f"{arguments.model}, {arguments.dtype}", arguments.device, columns)
    for length in dict.fromkeys(length for _, length in runners):
        ours, stock = seconds["kattn", length], seconds.get(("stock", length))
        sized = [f"{sizes[key] / 1e6:.1f}" if key in sizes else "" for key in (("kattn", length), ("stock", length))]
        row([f"{length:,}", f"{ours / _TOKENS * 1e3:.1f}", f"{stock / ours:.2f}×" if stock else "", *sized])
