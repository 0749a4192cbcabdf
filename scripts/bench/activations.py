"""Refined, or with --plot every method and peer, on a pretrained model's real activations."""

import argparse
import functools
import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor

import kattn
from bench.exact import rounded
from bench.peers import peer_for
from bench.timing import heading, on_fastest_backend, race, row
from kattn.conversion.layers import Layer
from kattn.data import files
from kattn.measuring import samples
from kattn.measuring.comparison import errors, mean_of_values
from kattn.measuring.copies import as_batch, observed_twin, twin
from kattn.measuring.plots import draw_tradeoff
from kattn.measuring.resources import hardware
from kattn.measuring.tails import Tail, query_errors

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
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--backend", default="auto", help="of the measured calls; flex on a CPU is not timed")
    parser.add_argument("--whole", action="store_true", help="also time the whole model against the stock one")
    parser.add_argument("--training", action="store_true", help="also time a forward and a backward pass")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw error against time")


@torch.no_grad()
def run(arguments: argparse.Namespace) -> None:
    columns = ["tokens", "layers", "method", "error", "worst layer", "tail", "keys seen", "vs SDPA"]
    heading(f"{arguments.model}, {arguments.dtype}", arguments.device, columns)
    for length in arguments.lengths:
        model, inputs = load(arguments.model, arguments.text, arguments.image, length, arguments.dtype)
        model, inputs = model.to(arguments.device), {name: x.to(arguments.device) for name, x in inputs.items()}
        results = _measure(arguments, model.base_model, inputs)
        sdpa, baseline = results.pop(("sdpa", ""), None), results.pop(("mean", ""), None)
        if arguments.training:
            theirs, ours = (fmean(results.pop(("training", name)).seconds) for name in ("sdpa", "refined"))
            row([f"{length:,}", "", "refined, training", "", "", "", "", f"{theirs / ours:.1f}×"])
        curves = defaultdict(list)
        for (name, size), found in results.items():
            time = fmean(found.seconds) / fmean(sdpa.seconds) if sdpa else math.nan
            curves[name].append((size, time, fmean(found.errors)))
            figures = [f"{x:.3f}" for x in (fmean(found.errors), max(found.errors), found.tail.value)]
            keys = f"{found.usage.key_share:.0%}" if found.usage.queries else ""
            row(
                [f"{length:,}", len(found.errors), f"{name} {size}", *figures, keys, f"{1 / time:.1f}×" if sdpa else ""]
            )
        if arguments.whole:
            _whole(arguments, model.base_model, inputs, length)
        if baseline is not None:
            figure = Figure(figsize=(8, 4.6), layout="constrained")
            draw_tradeoff(figure.subplots(), curves, fmean(baseline.errors))
            figure.suptitle(f"{arguments.model}, {length:,} tokens; {hardware(arguments.device)}", parse_math=False)
            figure.savefig(arguments.plot, dpi=110)


@dataclass
class _Figures:
    errors: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    tail: Tail = field(default_factory=Tail)
    usage: kattn.Usage = field(default_factory=kattn.Usage)


def _measure(arguments: argparse.Namespace, model: Any, inputs: dict[str, Any]) -> dict[tuple[str, str], _Figures]:
    """By name and size. Errors are from kattn's exact kernel in fp32, which saves running SDPA on every layer."""
    results, seen, device = defaultdict(_Figures), [], arguments.device
    is_timed = device.type != "cpu" or arguments.backend != "flex"

    def observe(layer: Layer, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any], _: Any) -> Tensor:
        seen.append(layer)
        tensors, is_causal, scale = (query, key, value), options["is_causal"], options["scale"]
        attend = functools.partial(kattn.attention, *tensors, is_causal=is_causal, scale=scale)
        if (len(seen) - 1) % arguments.every:
            return attend(kattn.Refined())
        exact = kattn.attention(*(x.float() for x in tensors), "exact", is_causal=is_causal, scale=scale)
        runners: dict[Any, Any] = {}
        outs: dict[Any, Tensor] = {}
        times = len(results["sdpa", ""].seconds) if is_timed else math.inf  # contents do not matter to it
        if times < (3 if key.shape[2] < 20_000 else 1):
            sdpa = functools.partial(F.scaled_dot_product_attention, is_causal=is_causal, scale=scale, enable_gqa=True)
            runners["sdpa", ""] = on_fastest_backend(functools.partial(sdpa, *tensors), device)
            if device.type == "cpu":
                runners["exact", "16 bits"] = functools.partial(rounded, *tensors, is_causal, scale)
        if arguments.plot:
            runners["mean", ""] = functools.partial(mean_of_values, *tensors, options)
        for method in PLOTTED if arguments.plot else [kattn.Refined()]:
            if not method.refusal(is_causal=is_causal):
                name = method.name, f"{getattr(method, method.size):g}"
                runners[name] = functools.partial(attend, method, backend=arguments.backend)
                outs[name] = runners[name](usage=results[name].usage)  # which also loads its kernels
                if query.shape == key.shape and (peer := peer_for(method, tensors, None, is_causal)):
                    runners[peer.name, name[1]] = peer.run
        keeping = {name: lambda name=name: outs.update({name: runners[name]()}) for name in runners}
        for name, seconds in race(keeping if is_timed else {}, device, patience=0.2).items():
            results[name].seconds.append(seconds)
        for name, out in outs.items():
            results[name].errors.append(errors(out, exact, options)[0])
            results[name].tail.add(query_errors(out, exact, None))
        if arguments.training:
            leaves = [x.detach().requires_grad_() for x in tensors]
            fixed = {"is_causal": is_causal, "scale": scale, "backend": arguments.backend}
            steps = {"refined": functools.partial(kattn.attention, method="refined", **fixed)}
            steps |= {"sdpa": sdpa} if len(seen) == 1 else {}
            for name, seconds in race(
                {x: functools.partial(_step, steps[x], leaves) for x in steps}, device, 0.6
            ).items():
                results["training", name].seconds.append(seconds)
        return exact.to(query.dtype)

    observed_twin(model, observe)(**inputs)
    return results


@torch.enable_grad()
def _step(attend: Any, leaves: list[Tensor]) -> None:
    out = attend(*leaves)
    torch.autograd.grad(out, leaves, out.detach())


def _whole(arguments: argparse.Namespace, model: Any, inputs: dict[str, Any], length: int) -> None:
    models = {"stock": model} | {method: kattn.convert(twin(model), method) for method in ("exact", "refined")}
    runners = {name: functools.partial(rival, **inputs) for name, rival in models.items()}
    with kattn.backend(arguments.backend):
        seconds = race(runners, arguments.device, patience=0 if arguments.device.type == "cpu" else 1)
    for method in ("exact", "refined"):
        row([f"{length:,}", "whole model", method, "", "", "", "", f"{seconds['stock'] / seconds[method]:.2f}×"])


def load(
    name: str, text_file: Path | None, image: Path | None, length: int, dtype: str = "float32"
) -> tuple[Any, dict[str, Any]]:
    config = samples.load_config(name)
    if image:
        model = samples.load_model(name, dtype=dtype)
        return model, as_batch(model, samples.image_inputs(name, model, files.read_image(image), length))
    if length > (limit := config.max_position_embeddings):
        rope = config.rope_parameters.get("full_attention", config.rope_parameters)  # ModernBERT has two
        rope |= {"rope_type": "yarn", "factor": length / limit, "original_max_position_embeddings": limit}
        config.max_position_embeddings = length
    config.use_cache = False
    text = files.read_text(text_file) if text_file else files.builtin_text()
    (inputs,) = samples.text_windows(
        samples.load_tokenizer(name), text[: samples.CHARACTERS_PER_TOKEN * length], length
    )
    return samples.load_model(name, config=config, dtype=dtype), inputs
