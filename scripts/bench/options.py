"""Error against size for each option of Performer and Nystrom, on an encoder's real activations."""

import argparse
import dataclasses
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

import kattn
from bench.activations import load
from bench.exact import CPU
from bench.peers import peer_for
from bench.timing import heading, row
from kattn.approx.landmarks import CHOICES
from kattn.conversion.layers import Layer
from kattn.measuring.comparison import errors, mean_of_values
from kattn.measuring.copies import observed_twin

METHODS = [
    *(kattn.Performer(projection=kind) for kind in ("orthogonal", "gaussian", "sobol", "fastfood")),
    *(kattn.Performer(map=kind) for kind in ("hyperbolic", "optimal", "trigonometric", "relu", "elu", "sampled")),
    *(kattn.Performer(map=kind, balance=True) for kind in ("positive", "optimal")),
    kattn.Nystrom(),
    *(kattn.Nystrom(choice="kmeans", solve=solve) for solve in ("iterative", "truncated")),
    *(kattn.Nystrom(choice=choice, solve="ridge") for choice in CHOICES if choice != "learned"),
]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--image", type=Path)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--sizes", nargs="+", type=int, default=[16, 64, 256])
    parser.add_argument("--every", type=int, default=1, help="measure every nth layer")
    parser.add_argument("--plot", type=Path, metavar="FILE")


@torch.no_grad()
def run(arguments: argparse.Namespace) -> None:
    found: dict[tuple[str, str], dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    baselines, seen = [], []

    def observe(layer: Layer, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any], exact: Any) -> Tensor:
        tensors, reference = (query, key, value), exact()
        seen.append(layer)
        if (len(seen) - 1) % arguments.every:
            return reference
        baselines.append(errors(mean_of_values(*tensors, options), reference, options)[0])
        for method in METHODS:
            for size in arguments.sizes:
                sized = dataclasses.replace(method, **{method.size: size})
                outs = {str(method): kattn.attention(*tensors, sized, **options)}
                if str(method) == method.name and (peer := peer_for(sized, tensors, None, False)):
                    outs[peer.name] = peer.run()
                for label, out in outs.items():
                    found[method.size, label][size].append(errors(out, reference, options)[0])
        return reference

    model, inputs = load(arguments.model, arguments.text, arguments.image, arguments.length)
    observed_twin(model.base_model, observe)(**inputs)
    title = f"{arguments.model}, {arguments.length:,} tokens, mean of {len(baselines)} layers"
    heading(title, CPU, ["method", *map(str, arguments.sizes)])
    row(["the mean of the values", *[f"{fmean(baselines):.3f}"] * len(arguments.sizes)])
    figure = Figure(figsize=(12, 4.6), layout="constrained")
    panels = dict(zip(("features", "landmarks"), figure.subplots(1, 2)))
    for (size, label), by_size in found.items():
        curve, axes = [fmean(layers) for layers in by_size.values()], panels[size]
        row([label, *(f"{error:.3f}" for error in curve)])
        axes.plot(arguments.sizes, curve, ".--" if len(axes.lines) > 9 else ".-", label=label.rpartition(":")[2])
    for size, axes in panels.items():
        axes.axhline(fmean(baselines), color="grey", linestyle=":", label="mean of the values")
        axes.set(xscale="log", xlabel=size, ylabel="relative error", ylim=(0, 1.6))
        axes.set_xticks(arguments.sizes, map(str, arguments.sizes))
        axes.minorticks_off()
        axes.legend(fontsize=7, loc="upper left", bbox_to_anchor=(1, 1))
    figure.suptitle(title, parse_math=False)
    if arguments.plot:
        figure.savefig(arguments.plot, dpi=100)
