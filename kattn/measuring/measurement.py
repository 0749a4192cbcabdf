"""`kattn.measure`, for a model or for the user's own tensors."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from kattn.checks import require_integer
from kattn.conversion.hf.layers import Layer
from kattn.conversion.plan import install, layer_status, make_plan, mechanism_of, require_layers
from kattn.measuring.comparison import Comparison
from kattn.measuring.copies import as_batch, exact_twin, observed_twin, twin
from kattn.measuring.recall import RecallProbe
from kattn.measuring.report import Report
from kattn.measuring.resources import clock, hardware, timed
from kattn.measuring.samples import saved_tokenizer
from kattn.measuring.tasks import Task, choose_task
from kattn.methods.base import Method
from kattn.methods.functional import attention
from kattn.methods.spelling import MethodLike, parse_method

Methods = MethodLike | Iterable[MethodLike] | None
Progress = Callable[[str], None]

OWN = "converted"  # the label of a converted model's own methods and projections
_DEFAULTS = ("refined", "performer", "nystrom")
_MOST_SEEDS, _MOST_PLANTED = 1000, 10_000
_SWEEPS = {
    "tolerance": (0.0125, 0.025, 0.1, 0.2),
    "features": (64, 128, 256, 512, 1024),
    "landmarks": (16, 32, 64, 128, 256),
}


@torch.no_grad()
def measure(
    model: nn.Module,
    inputs: Any,
    methods: Methods = None,
    *,
    seeds: int = 3,
    sweep: bool = False,
    recall: int = 0,
    tokenizer: Any = None,
    progress: Progress = lambda _: None,
) -> Report:
    """Error by layer and head, effect on the output, time and memory. The model is left as it was.

    Args:
        model: A transformers model, converted or not, or a module with `kattn.Attention` layers.
        inputs: The model's keyword arguments, such as a tokenizer's output, or its first argument.
        methods: By default a converted model's own, or else all three approximations.
        seeds: How many draws to average a random method over.
        sweep: Also measure each method at other sizes, by layer only.
        recall: How many numbers to plant for the recall probe of a causal language model.
        tokenizer: For the recall probe and the mask token; by default the one saved with the model.
        progress: Told what is being measured.
    """
    require_integer("seeds", seeds, 1, _MOST_SEEDS)
    require_integer("recall", recall, 0, _MOST_PLANTED)
    layers = require_layers(model)
    batch = as_batch(model, inputs)
    device = next(model.parameters()).device
    own = methods is None and any(not status.method.is_exact for status in layer_status(model))
    chosen = {} if own else _parse(methods, device)
    swept = _swept(chosen) if sweep else chosen
    stock = exact_twin(model)
    if tokenizer is None and "input_ids" in batch and (recall or type(model).__name__.endswith("ForMaskedLM")):
        tokenizer = saved_tokenizer(model)
    task = choose_task(stock, batch, getattr(tokenizer, "mask_token_id", None))
    probe = _recall_probe(task, tokenizer, recall)

    comparison, mechanisms, overhead = Comparison(seeds), {layer.path: mechanism_of(layer) for layer in layers}, 0.0

    def observe(layer: Layer, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any], exact: Any) -> Tensor:
        nonlocal overhead
        if query.shape[2] == key.shape[2] == 1:
            return exact()
        progress(layer.path)
        start = clock(device)
        _require_finite(f"in the exact model's {layer.path}, the ", query, key, value)
        rivals: dict[str, tuple[Method, Tensor | None]] = {
            label: (method, None)
            for label, method in swept.items()
            if not layer.exact_reason(method) and not method.refusal(is_causal=options["is_causal"])
        }
        if own and (mine := mechanisms[layer.path]) is not None and not mine.method.is_exact:
            rivals[OWN] = (mine.method.approximating(device), getattr(mine, mine.buffer))
        out, seconds = comparison.add(layer.path, (query, key, value), options, exact, rivals)
        overhead += clock(device) - start - seconds
        return out

    observed = observed_twin(model, observe)
    for weight in model.parameters():
        weight.sum()  # brings mapped weights into memory, or the first pass would pay for it
    exact, exact_seconds = timed(lambda: task.run(observed), device, at_least=0)
    exact_seconds -= overhead
    if exact_seconds < 2:  # too quick for one cold run to be fair
        exact_seconds = timed(lambda: task.run(stock), device, at_least=0.5)[1]
    report = Report(_subject(model, batch), hardware(device), comparison.results)
    report.outputs["exact"] = task.score(exact, exact) | {"seconds": exact_seconds, "speedup": 1.0}
    if probe is not None:
        progress("exact: recall")
        exact_recalled = probe.run(stock)
        report.outputs["exact"] |= probe.score(exact_recalled, exact_recalled)

    for label, method in {OWN: None}.items() if own else chosen.items():
        converted = twin(model)
        if method is not None:
            install(converted, make_plan(layers, method))
        reasons = Counter(status.reason for status in layer_status(converted) if status.reason)
        report.notes += [f"{label}: {n} of {len(layers)} layers stay exact: {reason}" for reason, n in reasons.items()]
        if label not in report.summaries:
            continue
        progress(f"{label}: whole model")
        result, seconds = timed(lambda model=converted: task.run(model), device, at_least=0.5)  # type: ignore[misc]
        figures = task.score(result, exact) | task.extras(converted)
        if probe is not None:
            progress(f"{label}: recall")
            figures |= probe.score(probe.run(converted), exact_recalled)
        report.outputs[label] = figures | {"seconds": seconds, "speedup": exact_seconds / seconds}
    return _finished(report)


@torch.no_grad()
def measure_tensors(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    methods: Methods = None,
    *,
    seeds: int = 3,
    sweep: bool = False,
    **options: Any,
) -> Report:
    """`measure` for one attention call. `options` (`key_mask`, `is_causal`, ...) go to `kattn.attention`."""
    require_integer("seeds", seeds, 1, _MOST_SEEDS)
    chosen = _parse(methods, query.device)
    report = Report(f"query {list(query.shape)}, key {list(key.shape)}, {_name(query.dtype)}", hardware(query.device))
    rivals: dict[str, tuple[Method, Tensor | None]] = {}
    for label, method in (_swept(chosen) if sweep else chosen).items():
        if not (refusal := method.refusal(is_causal=options.get("is_causal", False))):
            rivals[label] = (method, None)
        elif label in chosen:
            report.notes.append(f"{label}: {refusal}")
    attention(query[..., :0, :], key, value, "exact")  # names what is wrong with the shapes
    if 0 in (query.numel(), value.numel()) or not rivals:
        raise ValueError("; ".join(report.notes) or "the tensors are empty")
    _require_finite("", query, key, value)
    comparison = Comparison(seeds, report.layers)
    comparison.add(
        "attention", (query, key, value), options, lambda: attention(query, key, value, "exact", **options), rivals
    )
    return _finished(report)


def _require_finite(place: str, *tensors: Tensor) -> None:
    for name, x in zip(("query", "key", "value"), tensors):
        if not (finite := x.isfinite()).all():
            first = [int(n) for n in torch.unravel_index(finite.flatten().byte().argmin(), x.shape)]
            raise ValueError(f"{place}{name} has NaN or infinity, first at {first}, so no error can be measured")


def _parse(methods: Methods, device: torch.device) -> dict[str, Method]:
    listed: Any = (
        _DEFAULTS if methods is None else [methods] if isinstance(methods, Method | str | Mapping) else methods
    )
    parsed = {str(method): method.approximating(device) for method in map(parse_method, listed)}
    if not parsed:
        raise ValueError("methods is empty")
    return parsed


def _swept(methods: dict[str, Method]) -> dict[str, Method]:
    others = [
        dataclasses.replace(method, **{method.size: size})
        for method in methods.values()
        for size in _SWEEPS.get(method.size, ())
    ]
    return methods | {str(method): method for method in others if method not in methods.values()}


def _recall_probe(task: Task, tokenizer: Any, count: int) -> RecallProbe | None:
    if count == 0:
        return None
    if getattr(task, "figure", None) != "perplexity" or tokenizer is None:
        raise ValueError("the recall probe needs a causal language model and its tokenizer")
    ids, mask = task.batch["input_ids"][0], task.batch.get("attention_mask")
    return RecallProbe(ids if mask is None else ids[mask[0].bool()], tokenizer, count)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _subject(model: nn.Module, batch: dict[str, Any]) -> str:
    name, first = next((name, x) for name, x in batch.items() if isinstance(x, Tensor))
    size = f"{first.shape[-1]:,} tokens" if name == "input_ids" else f"input {list(first.shape)}"
    return (
        f"{getattr(model, 'name_or_path', '') or type(model).__name__}, {size}, {_name(next(model.parameters()).dtype)}"
    )


def _finished(report: Report) -> Report:
    if not report.layers:
        raise ValueError("there is nothing to measure: " + ("; ".join(report.notes) or "no layer can be approximated"))
    for label, summary in report.summaries.items():
        if summary.exact_share == 1 and label.startswith("refined") and label in (report.outputs or report.summaries):
            report.notes.append(
                f"{label}: exact attention is faster on this input; refined:fallback=false approximates anyway"
            )
    return report
