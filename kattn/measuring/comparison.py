"""Methods against exact attention on one set of queries, keys and values."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kattn import backends
from kattn.measuring.report import LayerResult
from kattn.measuring.resources import peak_bytes, timed
from kattn.measuring.tails import Tail, query_errors
from kattn.methods.base import Method, Usage
from kattn.methods.functional import attention
from kattn.methods.performer import Performer
from kattn.runtime import widen

SDPA = "sdpa"
SHORTEST = 512  # up to this many tokens, a converted model that runs exactly uses its own attention function
_EVERY = 8  # one call in this many is also timed on shorter inputs
_MASKS = ("key_mask", "query_mask", "segment_ids")

Tensors = tuple[Tensor, Tensor, Tensor]
Rivals = dict[str, tuple[Method, Tensor | None]]
"""Methods by label, each with its own projections or None."""


def real_queries(out: Tensor, options: dict[str, Any]) -> Tensor | None:
    mask, key_mask = options.get("query_mask"), options.get("key_mask")
    if mask is None and key_mask is not None and not options.get("independent_queries"):
        mask = key_mask if key_mask.shape[1] == out.shape[2] else None
    return None if mask is None else mask.bool().to(out.device)


def errors(out: Tensor, reference: Tensor, options: dict[str, Any]) -> tuple[float, list[float]]:
    """The relative L2 error over real queries: overall, and for each head."""
    mask = real_queries(out, options)

    def squares(x: Tensor) -> Tensor:
        rows = torch.linalg.vector_norm(x, dim=-1).square()
        return (rows if mask is None else torch.where(mask[:, None], rows, 0)).sum((0, 2))

    wrong, norms = squares(widen(out) - widen(reference)), squares(widen(reference)).clamp(min=1e-30)
    return float((wrong.sum() / norms.sum()).sqrt()), (wrong / norms).sqrt().tolist()


def mean_of_values(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
    """Equal weights on every visible key. A Performer gives them for zero keys, in linear time, under any mask."""
    masks: dict[str, Any] = {name: options.get(name) for name in _MASKS}
    query, key = (x.new_zeros(*x.shape[:3], 16) for x in (query, key))
    return attention(query, key, value, Performer(features=1), is_causal=options.get("is_causal", False), **masks)


def require_finite(place: str, *tensors: Tensor) -> None:
    for name, x in zip(("query", "key", "value"), tensors):
        if not (finite := x.isfinite()).all():
            first = [int(n) for n in torch.unravel_index(finite.flatten().byte().argmin(), x.shape)]
            raise ValueError(f"{place}{name} has NaN or infinity, first at {first}, so no error can be measured")


def sdpa(tensors: Tensors, options: dict[str, Any]) -> Tensor:
    """PyTorch's own kernel, where `Exact` might choose kattn's."""
    forced: dict[str, Any] = options | {"backend": "torch"}
    return attention(*tensors, "exact", **forced)


def shortened(tensors: Tensors, options: dict[str, Any], length: int) -> tuple[Tensors, dict[str, Any]]:
    """A self-attention call on its first `length` tokens."""
    query, key, value = (x[:, :, :length] for x in tensors)
    cut = {name: x[:, :length] if name in _MASKS and x is not None else x for name, x in options.items()}
    return (query, key, value), cut


@dataclass
class Comparison:
    """Collects results over a model's layers."""

    seeds: int
    scaled: Collection[str] = ()  # the labels to time on shorter inputs too
    document: int = 0
    results: list[LayerResult] = field(default_factory=list)
    tails: dict[str, Tail] = field(default_factory=lambda: defaultdict(Tail))
    length: int = 0  # of the longest self-attention
    # Seconds by label on a sample of the calls, at their whole length, at half of it, and so on.
    halved: dict[str, dict[int, float]] = field(default_factory=lambda: defaultdict(lambda: defaultdict(float)))
    _peaks: dict[Any, int] = field(default_factory=dict)
    _longest_calls: int = 0

    def add(
        self, layer: str, tensors: Tensors, options: dict[str, Any], exact: Callable[[], Tensor], methods: Rivals
    ) -> tuple[Tensor, float]:
        """Compare `methods` with `exact`, which runs on PyTorch's kernels. Returns the exact output and its time."""
        query, key, _ = tensors

        def cost(label: str, fn: Callable[[], Tensor]) -> tuple[Tensor, float, int]:
            # Memory is taken once for each shape, which also warms up.
            shape = (label, query.shape, key.shape)
            if shape not in self._peaks:
                self._peaks[shape] = peak_bytes(fn, query.device)
            return *timed(fn, query.device), self._peaks[shape]

        with backends.backend("torch"):
            reference, exact_seconds, exact_peak = cost(SDPA, exact)
        baseline, head_baselines = errors(mean_of_values(*tensors, options), reference, options) if methods else (0, [])
        times = {SDPA: exact_seconds}
        for label, (method, projections) in methods.items():
            usage = Usage()
            run = functools.partial(attention, *tensors, method, projections=projections, usage=usage, **options)
            out, times[label], peak = cost(label, run)
            found, tail = [], Tail()
            for seed in range(self.seeds if method.reseeded(1) != method and projections is None else 1):
                out = attention(*tensors, method.reseeded(seed), **options) if seed else out
                found.append(errors(out, reference, options))
                each = query_errors(out, reference, real_queries(out, options))
                tail.add(each)
                self.tails[label].add(each)
            self.results.append(
                LayerResult(
                    layer=layer,
                    method=label,
                    error=sum(error for error, _ in found) / len(found),
                    head_errors=torch.tensor([heads for _, heads in found]).mean(0).tolist(),
                    seed_errors=[error for error, _ in found],
                    baseline=baseline,
                    head_baselines=head_baselines,
                    seconds=times[label],
                    exact_seconds=exact_seconds,
                    peak_bytes=peak,
                    exact_peak_bytes=exact_peak,
                    exact_share=usage.exact_share if usage.queries else 0.0,
                    tail=tail.value,
                    document=self.document,
                )
            )
        if self.document == 0 and options.get("attn_mask") is None and query.shape[2] == key.shape[2] >= self.length:
            self._time_halves(
                tensors, options, {label: x for label, x in methods.items() if label in self.scaled}, times
            )
        return reference, exact_seconds

    def _time_halves(self, tensors: Tensors, options: dict[str, Any], methods: Rivals, times: dict[str, float]) -> None:
        query = tensors[0]
        if query.shape[2] > self.length:
            self.length, self._longest_calls = query.shape[2], 0
            self.halved.clear()
        self._longest_calls += 1
        if self._longest_calls % _EVERY != 1:
            return
        for label in (SDPA, *methods):
            self.halved[label][0] += times[label]
        for step in range(1, self.length.bit_length()):
            if (length := self.length >> step) <= SHORTEST:
                break
            start, cut = shortened(tensors, options, length)
            runs = {SDPA: functools.partial(sdpa, start, cut)}
            for label, (method, projections) in methods.items():
                runs[label] = functools.partial(attention, *start, method, projections=projections, **cut)
            for label, run in runs.items():
                if query.is_cuda:
                    run()  # a GPU picks or builds a kernel for each new shape
                self.halved[label][step] += timed(run, query.device, at_least=0.02)[1]
