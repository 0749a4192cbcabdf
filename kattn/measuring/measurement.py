"""`kattn.measure`, for a model or for the user's own tensors."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from kattn.checks import require_integer
from kattn.conversion.layers import Layer
from kattn.conversion.plan import install, layer_status, make_plan, require_layers
from kattn.measuring.comparison import Comparison, Rivals, require_finite, sdpa
from kattn.measuring.copies import as_batch, exact_twin, twin
from kattn.measuring.passes import STOCK, Passes, Progress, over_documents, with_speeds
from kattn.measuring.probes import Probes, Wanted
from kattn.measuring.report import Recommendation, Report
from kattn.measuring.resources import hardware
from kattn.measuring.retrieval import Embeddings
from kattn.measuring.samples import saved_pooling, saved_tokenizer
from kattn.measuring.tasks import Features, choose_task
from kattn.measuring.verdict import Judge
from kattn.methods.base import Method
from kattn.methods.exact import Exact
from kattn.methods.functional import attention
from kattn.methods.spelling import MethodLike, parse_method

Methods = MethodLike | Iterable[MethodLike] | None

OWN = "converted"  # the label of a converted model's own methods and projections
_DEFAULTS = ("refined", "performer", "nystrom")
_BASELINE: dict[str, Method] = {"exact": Exact()}
_CONVERT = "kattn.convert(model, {})"
_MOST_SEEDS = 1000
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
    tasks: bool | str | Iterable[str] = False,
    task_lengths: Iterable[int] | None = None,
    contexts: int = 1,
    decode: int = 0,
    tokenizer: Any = None,
    progress: Progress = lambda _: None,
) -> Report:
    """Error by layer and head, effect on the output, time, memory, and a verdict. The model is left as it was.

    Args:
        model: Any model that `kattn.convert` takes, converted or not.
        inputs: The model's keyword arguments, such as a tokenizer's output, or its first argument; or a list of
            those, one for each document.
        methods: By default a converted model's own, or else all three approximations. `Exact` is always added.
        seeds: How many draws to average a random method over.
        sweep: Also measure each method at other sizes, by layer only.
        recall: How many numbers to plant for the recall probe of a causal language model.
        tasks: Which tasks to set a causal language model, or True for all. Facts are planted in the first document.
        task_lengths: Of the tasks' contexts; by default the first document's, and half of that.
        contexts: How many to make for each task at each length.
        decode: How many of the first document's last tokens to feed through the cache one at a time.
        tokenizer: For planted facts and the mask token; by default the one saved with the model.
        progress: Told what is being measured.
    """
    require_integer("seeds", seeds, 1, _MOST_SEEDS)
    layers, batches = require_layers(model), _documents(model, inputs)
    device, stock = _typical(model, batches[0]).device, exact_twin(model)
    present = [layer.status().method for layer in layers if not layer.status().method.is_exact]
    own = methods is None and bool(present)
    asked = {} if own else _parse(methods, device)
    chosen = asked | _BASELINE
    if tokenizer is None and "input_ids" in batches[0]:
        tokenizer = saved_tokenizer(model) if recall or tasks or type(model).__name__.endswith("ForMaskedLM") else None
    jobs = [choose_task(stock, batch, getattr(tokenizer, "mask_token_id", None)) for batch in batches]
    probes = Probes(jobs[0], tokenizer, Wanted(recall, tasks, task_lengths, contexts, decode))

    swept = (_swept(asked) if sweep else asked) | _BASELINE
    mechanisms = {layer.path: layer.mechanism for layer in layers if own}

    def rivals(layer: Layer, is_causal: bool) -> Rivals:
        found: Rivals = {}
        if (mine := mechanisms.get(layer.path)) is not None and not mine.method.is_exact:
            found[OWN] = (mine.method.approximating(device), getattr(mine, mine.buffer))
        for label, method in swept.items():
            if not layer.exact_reason(method) and not method.refusal(is_causal=is_causal):
                found[label] = (method, None)
        # The baseline is timed where the approximations are, so that their speeds compare.
        return found if found.keys() != _BASELINE.keys() or asked == _BASELINE else {}

    comparison = _comparison(seeds, chosen)
    report = Report(_subject(model, batches), hardware(device), comparison.results)
    models = _conversions(model, layers, _BASELINE | ({OWN: None} if own else asked), report)
    passes = Passes(model, stock, device, comparison, rivals, progress)
    embeddings = Embeddings(saved_pooling(model) if isinstance(jobs[0], Features) else "mean", len(jobs))
    for job in jobs:
        reference = passes.reference(job)
        measured = {result.method for result in report.layers}
        if methods is not None and not measured and asked != _BASELINE:
            raise ValueError("there is nothing to measure: " + ("; ".join(report.notes) or "no layer was reached"))
        models = {label: x for label, x in models.items() if label in measured or label in _BASELINE}
        for label, figures in passes.compare(job, reference, models, embeddings).items():
            report.documents.setdefault(label, []).append(figures)
    report.outputs = with_speeds(
        {label: over_documents(found) | embeddings.figures(label, STOCK) for label, found in report.documents.items()}
    )
    _finish(report, comparison, swept)
    # Minutes of questions would tell nothing new about an untrained method that nobody asked for.
    skipped = {*_BASELINE, *(report.untrained if methods is None else ())}
    probes.run(stock, {label: x for label, x in models.items() if label not in skipped}, report, progress)

    ids = batches[0].get("input_ids")
    length = comparison.length or (0 if ids is None else ids.shape[-1])
    judge = Judge(report, comparison, length, any(layer.skips_work for layer in layers))
    if any(method.needs_training for method in present):
        reason = "leave the model alone. If it was trained with its present method, exact attention is no reference."
        report.recommendation = Recommendation(None, reason)
    elif OWN in models:
        report.recommendation = judge.review(OWN, _CONVERT)
    else:
        report.recommendation = judge.recommend({x: chosen[x] for x in models}, _CONVERT)
    return report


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
    asked = _parse(methods, query.device)
    report = Report(f"query {list(query.shape)}, key {list(key.shape)}, {_name(query.dtype)}", hardware(query.device))
    swept: dict[str, Method] = {}
    for label, method in (_swept(asked) if sweep else asked).items():
        if not (refusal := method.refusal(is_causal=options.get("is_causal", False))):
            swept[label] = method
        elif label in asked:
            report.notes.append(f"{label}: {refusal}")
    attention(query[..., :0, :], key, value, "exact")  # names what is wrong with the shapes
    if 0 in (query.numel(), value.numel()) or not swept:
        raise ValueError("; ".join(report.notes) or "the tensors are empty")
    tensors, chosen = (query, key, value), {label: x for label, x in asked.items() if label in swept} | _BASELINE
    require_finite("", *tensors)
    comparison = _comparison(seeds, chosen)
    rivals: Rivals = {label: (method, None) for label, method in (swept | _BASELINE).items()}
    comparison.add("attention", tensors, options, lambda: sdpa(tensors, options), rivals)
    report.layers = comparison.results
    _finish(report, comparison, swept)
    code = "kattn.attention(query, key, value, {}" + ", is_causal=True" * bool(options.get("is_causal")) + ")"
    report.recommendation = Judge(report, comparison, key.shape[2]).recommend(chosen, code)
    return report


def _documents(model: nn.Module, inputs: Any) -> list[dict[str, Any]]:
    if not isinstance(inputs, list):
        return [as_batch(model, inputs)]
    if not inputs:
        raise ValueError("inputs is an empty list")
    return [as_batch(model, document) for document in inputs]


def _typical(model: nn.Module, batch: dict[str, Any]) -> Tensor:
    """A tensor with the model's device and dtype."""
    return next(model.parameters(), next(x for x in batch.values() if isinstance(x, Tensor)))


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


def _comparison(seeds: int, chosen: dict[str, Method]) -> Comparison:
    return Comparison(seeds, [label for label, method in chosen.items() if not method.needs_training])


def _conversions(
    model: nn.Module, layers: list[Layer], methods: Mapping[str, Method | None], report: Report
) -> dict[str, Any]:
    """A twin for each method, or as it is for None. The layers that stay exact are noted."""
    models = {label: twin(model) for label in methods}
    for label, method in methods.items():
        if method is not None:
            install(models[label], make_plan(layers, method))
        reasons = Counter(status.reason for status in layer_status(models[label]) if status.reason)
        report.notes += [f"{label}: {n} of {len(layers)} layers stay exact: {reason}" for reason, n in reasons.items()]
    return models


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _subject(model: nn.Module, batches: list[dict[str, Any]]) -> str:
    name, first = next((name, x) for name, x in batches[0].items() if isinstance(x, Tensor))
    size = f"{first.shape[-1]:,} tokens" if name == "input_ids" else f"input {list(first.shape)}"
    size += f" in the first of {len(batches):,} documents" if len(batches) > 1 else ""
    title = getattr(model, "name_or_path", "") or type(model).__name__
    return f"{title}, {size}, {_name(_typical(model, batches[0]).dtype)}"


def _finish(report: Report, comparison: Comparison, methods: dict[str, Method]) -> None:
    report.tails = {label: tail.value for label, tail in comparison.tails.items()}
    report.untrained = [x for x, method in methods.items() if method.needs_training and x in report.tails]
    for label, summary in report.summaries.items():
        if summary.exact_share == 1 and label.startswith("refined") and label in (report.outputs or report.summaries):
            report.notes.append(
                f"{label}: exact attention is faster on this input; refined:fallback=false approximates anyway"
            )
