"""Methods against exact attention on one set of queries, keys and values."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kattn.measuring.report import LayerResult
from kattn.measuring.resources import peak_bytes, timed
from kattn.methods.base import Method, Usage
from kattn.methods.functional import attention
from kattn.methods.performer import Performer
from kattn.runtime import widen


def errors(out: Tensor, reference: Tensor, options: dict[str, Any]) -> tuple[float, list[float]]:
    """The relative L2 error over real queries: overall, and for each head."""
    mask, key_mask = options.get("query_mask"), options.get("key_mask")
    if mask is None and key_mask is not None and not options.get("independent_queries"):
        mask = key_mask if key_mask.shape[1] == out.shape[2] else None

    def squares(x: Tensor) -> Tensor:
        rows = torch.linalg.vector_norm(x, dim=-1).square()
        return (rows if mask is None else torch.where(mask.bool()[:, None].to(x.device), rows, 0)).sum((0, 2))

    wrong, norms = squares(widen(out) - widen(reference)), squares(widen(reference)).clamp(min=1e-30)
    return float((wrong.sum() / norms.sum()).sqrt()), (wrong / norms).sqrt().tolist()


def mean_of_values(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
    """Equal weights on every visible key. A Performer gives them for zero keys, in linear time, under any mask."""
    masks: dict[str, Any] = {name: options.get(name) for name in ("key_mask", "query_mask", "segment_ids")}
    query, key = (x.new_zeros(*x.shape[:3], 16) for x in (query, key))
    return attention(query, key, value, Performer(features=1), is_causal=options.get("is_causal", False), **masks)


@dataclass
class Comparison:
    """Collects results over a model's layers."""

    seeds: int
    results: list[LayerResult] = field(default_factory=list)
    _peaks: dict[Any, int] = field(default_factory=dict)

    def add(
        self,
        layer: str,
        tensors: tuple[Tensor, Tensor, Tensor],
        options: dict[str, Any],
        exact: Callable[[], Tensor],
        methods: dict[str, tuple[Method, Tensor | None]],
    ) -> tuple[Tensor, float]:
        """Compare `methods`, each with its own projections or None. Returns the exact output and its time."""
        query, key, _ = tensors

        def cost(label: str, fn: Callable[[], Tensor]) -> tuple[Tensor, float, int]:
            # Memory is taken once for each shape, which also warms up.
            shape = (label, query.shape, key.shape)
            if shape not in self._peaks:
                self._peaks[shape] = peak_bytes(fn, query.device)
            return *timed(fn, query.device), self._peaks[shape]

        reference, exact_seconds, exact_peak = cost("sdpa", exact)
        baseline, head_baselines = errors(mean_of_values(*tensors, options), reference, options) if methods else (0, [])
        for label, (method, projections) in methods.items():
            usage = Usage()
            run = functools.partial(attention, *tensors, method, projections=projections, usage=usage, **options)
            out, seconds, peak = cost(label, run)
            found = [errors(out, reference, options)]
            if method.reseeded(1) != method and projections is None:
                others = (method.reseeded(n) for n in range(1, self.seeds))
                found += [errors(attention(*tensors, other, **options), reference, options) for other in others]
            self.results.append(
                LayerResult(
                    layer=layer,
                    method=label,
                    error=sum(error for error, _ in found) / len(found),
                    head_errors=torch.tensor([heads for _, heads in found]).mean(0).tolist(),
                    seed_errors=[error for error, _ in found],
                    baseline=baseline,
                    head_baselines=head_baselines,
                    seconds=seconds,
                    exact_seconds=exact_seconds,
                    peak_bytes=peak,
                    exact_peak_bytes=exact_peak,
                    exact_share=usage.exact_share if usage.queries else 0.0,
                )
            )
        return reference, exact_seconds
