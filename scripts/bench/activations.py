"""Refined, or with --plot every method and peer, on a pretrained model's real activations."""

import argparse
import functools
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor

import kattn
from bench.peers import peer_for
from bench.timing import heading, race, row
from kattn.conversion.hf.layers import Layer
from kattn.data import files
from kattn.measuring import samples
from kattn.measuring.comparison import errors, mean_of_values
from kattn.measuring.copies import observed_twin
from kattn.measuring.plots import SIZES, draw_tradeoff
from kattn.measuring.resources import hardware

CPU = torch.device("cpu")
PLOTTED = [
    *(kattn.Refined(tolerance) for tolerance in (0.01, 0.02, kattn.Refined().tolerance, 0.1, 0.2)),
    *(kattn.Performer(features) for features in (64, 256, 1024)),
    *(kattn.Nystrom(landmarks) for landmarks in (16, 64, 256)),
]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--image", type=Path)
    parser.add_argument(
        "--lengths", nargs="+", type=int, default=[4096, 8192], help="past the model's own, RoPE is scaled"
    )
    parser.add_argument("--every", type=int, default=1, help="measure every nth layer; the others run Refined")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw error against time")


@torch.no_grad()
def run(arguments: argparse.Namespace) -> None:
    columns = ["tokens", "layers", "method", "error", "worst layer", "ms a layer", "vs SDPA"]
    heading(f"{arguments.model}, float32", CPU, columns)
    for length in arguments.lengths:
        results = _measure(arguments, length, PLOTTED if arguments.plot else [kattn.Refined()])
        sdpa = sum(seconds for _, seconds in results.pop(("sdpa", "")))
        baseline = fmean(error for error, _ in results.pop(("mean", "")))
        curves = defaultdict(list)
        for (name, size), layers in results.items():
            found, seconds = [error for error, _ in layers], sum(seconds for _, seconds in layers)
            curves[name].append((size, seconds / sdpa, fmean(found)))
            figures = [
                f"{fmean(found):.3f}",
                f"{max(found):.3f}",
                f"{seconds / len(layers) * 1e3:.0f}",
                f"{sdpa / seconds:.2f}×",
            ]
            row([f"{length:,}", len(layers), f"{name} {size}", *figures])
        if arguments.plot:
            figure = Figure(figsize=(8, 4.6), layout="constrained")
            draw_tradeoff(figure.subplots(), curves, baseline)
            figure.suptitle(f"{arguments.model}, {length:,} tokens; {hardware(CPU)}", parse_math=False)
            figure.savefig(arguments.plot, dpi=110)


def _measure(
    arguments: argparse.Namespace, length: int, methods: list[Any]
) -> dict[tuple[str, str], list[tuple[float, float]]]:
    """The error and seconds of each layer, by name and size."""
    results, seen = defaultdict(list), []

    def observe(layer: Layer, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any], _: Any) -> Tensor:
        seen.append(layer)
        tensors, is_causal, scale = (query, key, value), options["is_causal"], options["scale"]
        if (len(seen) - 1) % arguments.every:
            return kattn.attention(*tensors, kattn.Refined(), **options)
        sdpa = functools.partial(
            F.scaled_dot_product_attention, *tensors, is_causal=is_causal, scale=scale, enable_gqa=True
        )
        runners = {("sdpa", ""): sdpa, ("mean", ""): functools.partial(mean_of_values, *tensors, options)}
        for method in (method for method in methods if not method.refusal(is_causal=is_causal)):
            size = f"{getattr(method, SIZES[method.name]):g}"
            runners[method.name, size] = functools.partial(
                kattn.attention, *tensors, method, is_causal=is_causal, scale=scale
            )
            if query.shape == key.shape and (peer := peer_for(method, tensors, None, is_causal)):
                runners[peer.name, size] = peer.run
        outs: dict[Any, Tensor] = {}
        keeping = {name: lambda name=name: outs.update({name: runners[name]()}) for name in runners}
        for name, seconds in race(keeping, CPU, patience=0.2 if arguments.plot else 0.5).items():
            results[name].append((errors(outs[name], outs["sdpa", ""], options)[0], seconds))
        return outs["sdpa", ""]

    model, inputs = load(arguments.model, arguments.text, arguments.image, length)
    observed_twin(model.base_model, observe)(**inputs)
    return results


def load(name: str, text_file: Path | None, image: Path | None, length: int) -> tuple[Any, dict[str, Any]]:
    config = samples.load_config(name)
    if image:
        model = samples.load_model(name)
        return model, samples.image_inputs(name, model, files.read_image(image), length)
    if length > (limit := config.max_position_embeddings):
        rope = config.rope_parameters.get("full_attention", config.rope_parameters)  # ModernBERT has two
        rope |= {"rope_type": "yarn", "factor": length / limit, "original_max_position_embeddings": limit}
        config.max_position_embeddings = length
    config.use_cache = False
    text = files.read_text(text_file) if text_file else files.builtin_text()
    (inputs,) = samples.text_windows(
        samples.load_tokenizer(name), text[: samples.CHARACTERS_PER_TOKEN * length], length
    )
    return samples.load_model(name, config=config), inputs
