"""Refined's route by tiles beside the fastest SDPA, on tokens around 256 topics. On a CPU its times mean nothing."""

import argparse
import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch

import kattn
from bench.timing import heading, on_fastest_backend, race, row
from kattn.measuring.comparison import errors


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--lengths", nargs="+", type=int, default=[16_384, 32_768, 131_072])
    parser.add_argument("--heads", type=int, default=16)
    parser.add_argument("--device", type=torch.device, default=torch.device("cuda"))
    parser.add_argument("--training", action="store_true", help="a forward and a backward pass")


def run(arguments: argparse.Namespace) -> None:
    title = f"Refined in tiles{', training' * arguments.training}, {arguments.heads} heads of 64, bfloat16"
    columns = ["tokens", "", "error", "keys seen", "SDPA, ms", "ms", "vs SDPA", "as a CUDA graph"]
    heading(title, arguments.device, columns)
    for is_causal, length in itertools.product((False, True), arguments.lengths):
        row([f"{length:,}", "causal" if is_causal else "bidirectional", *_figures(arguments, length, is_causal)])


def _figures(arguments: argparse.Namespace, length: int, is_causal: bool) -> list[str]:
    device, usage = arguments.device, kattn.Usage()
    topics, shape = torch.randint(256, (length,), device=device), (1, arguments.heads, length, 64)
    tensors = [torch.randn(shape, device=device)[:, :, topics] + 0.3 * torch.randn(shape, device=device) for _ in "qkv"]
    tensors = [x.bfloat16().requires_grad_(arguments.training) for x in tensors]
    ours = functools.partial(kattn.attention, *tensors, "refined", is_causal=is_causal, backend="flex")
    sdpa = functools.partial(torch.nn.functional.scaled_dot_product_attention, *tensors, is_causal=is_causal)
    error, _ = errors(ours(usage=usage).detach(), sdpa().detach(), {})

    def step(forward: Callable[[], Any]) -> Callable[[], Any]:
        return (lambda: torch.autograd.grad(forward(), tensors, tensors[0])) if arguments.training else forward

    runners = {"sdpa": on_fastest_backend(step(sdpa), device), "ours": step(ours)}
    runners["ours"]()  # compiles
    if device.type == "cuda" and not arguments.training:  # tells the cost of launching from that of the work
        try:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                ours()
            runners["graph"] = graph.replay
        except RuntimeError as failure:
            print(f"no CUDA graph: {failure}", file=sys.stderr)
    seconds = race(runners, device, 0.2)
    times = [f"{seconds[name] * 1e3:.1f}" for name in ("sdpa", "ours")]
    ratios = [f"{seconds['sdpa'] / seconds[name]:.2f}×" if name in seconds else "" for name in ("ours", "graph")]
    return [f"{error:.3f}", f"{usage.key_share:.0%}", *times, *ratios]
