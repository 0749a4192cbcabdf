"""Refined's attention to clustered keys: which clusters each query sees exactly, and the result.

Tensors are [N, Lq, ...] for N key heads; the queries of a group of heads are simply more queries. They come scaled.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kattn import backends
from kattn.backends import triton as gpu
from kattn.backends.torch.onednn import linear, speedup
from kattn.methods.base import Call
from kattn.methods.refined.clusters import Clusters
from kattn.ops.attend import Partial, attend_flat, merge
from kattn.ops.routed import SATURATED, Table, exact_where, landmark_rows, routed_sums
from kattn.ops.routes import Scores, choose
from kattn.runtime import LOG2E, widen

# Refining a cluster of n keys takes as long as SDPA on _PER_KEY · n + _PER_PAIR keys.
_PER_KEY, _PER_PAIR = 1.35, 24.0


def _ladder(like: Tensor) -> Tensor:
    """The thresholds that a head may get, as multiples of the tolerance."""
    return torch.arange(-4, 1.1, 0.25, dtype=like.dtype, device=like.device).exp2()


@dataclass(frozen=True)
class Far:
    """Keys that queries reach through clusters."""

    key: Tensor  # [N, L, D]
    value: Tensor  # [N, L, Dv]
    clusters: Clusters
    table: Table


@dataclass(frozen=True)
class Trial:
    """What each threshold of the ladder did to some probe queries, against their exact output."""

    errors: Tensor  # [N, T]: squared, summed over the probes
    norms: Tensor  # [N, 1]: of the exact outputs, likewise
    cost: Tensor  # [N, T]: as a share of exact attention's

    def after(self, earlier: "Trial | None") -> "Trial":
        """With a fading memory of `earlier` probes."""
        if earlier is None:
            return self
        return Trial(self.errors + 0.7 * earlier.errors, self.norms + 0.7 * earlier.norms, self.cost)

    def best(self, tolerance: float) -> tuple[Tensor, Tensor]:
        """[N] each: the loosest threshold that meets `tolerance`, or zero if none does, and its cost."""
        steps = (self.errors <= tolerance**2 * self.norms).cumprod(1).sum(1)
        thresholds = F.pad(_ladder(self.errors), (1, 0)) * tolerance
        return thresholds[steps], F.pad(self.cost, (1, 0), value=1.0).gather(1, steps[:, None])[:, 0]


def dense_heads(x: Tensor) -> Tensor:
    """One row's keys or values [1, N, L, D] as [N, L, D]."""
    return widen(x[0]).contiguous()


def scaled_queries(query: Tensor, call: Call) -> Tensor:
    """One row's queries [1, H, L, D] as [N, G · L, D], times the scale."""
    return (widen(query) * call.scale).reshape(call.key.shape[1], -1, query.shape[-1]).contiguous()


def _with_near(near: Partial | None, far: Partial) -> Partial:
    return far if near is None else merge(near, far)


def _scores(query: Tensor, clusters: Clusters, estimate: Partial) -> Scores:
    """The log of each landmark's likely error for each query.

    That is its weight × the spread of its logits × the spread of its values, over the size of the query's output.
    The weight allows for one key standing out, and large clusters are marked down for their cost.
    """
    residuals = query - clusters.query_mean
    unusual = torch.linalg.vecdot(residuals @ clusters.scatter, residuals).clamp_(min=1e-6).sqrt_()
    sizes, variance = clusters.sizes.clamp(min=1).to(query.dtype), clusters.variance
    standout = torch.minimum(variance / 2, (2 * variance * sizes.log()).sqrt())
    own = clusters.bias + (variance.clamp(max=1) * clusters.value_spread * 40 / (sizes + 8)).log() / 2
    rows = torch.cat([clusters.keys, standout[..., None], own.clamp(min=-1e30)[..., None]], -1)
    columns = torch.cat([query, (unusual * unusual.clamp(min=1))[..., None], torch.ones_like(unusual)[..., None]], -1)
    size = torch.linalg.vector_norm(estimate[0], dim=-1).clamp_(min=1e-30)
    return Scores(rows, columns, (unusual / size).log_() - estimate[1])


def _prices(far: Far) -> Tensor:
    return (far.clusters.sizes.to(far.key.dtype) * _PER_KEY + _PER_PAIR) * speedup(far.key)


@torch.no_grad()
def probe(query: Tensor, near: Partial | None, far: Far, tolerance: float) -> Trial:
    """Try every threshold on a few queries, at the cost of attending exactly with them."""
    clusters, (heads, probes, _) = far.clusters, query.shape
    coarse = attend_flat(query, clusters.keys, clusters.values, clusters.bias)
    estimate = _with_near(near, coarse)
    scores = linear(*_scores(query, clusters, estimate))
    levels = (_ladder(query) * tolerance).log()
    refined = (scores.mT[:, :, None] > levels[:, None]).to(query.dtype)  # [N, P, T, C]

    # What refining each cluster adds to a probe's sums, as in `routed_sums`.
    length = far.key.shape[1] + clusters.keys.shape[1]
    firsts = landmark_rows(clusters.sizes, far.table)
    firsts = firsts - firsts[:, :1]
    logits = torch.baddbmm(far.table.bias[:, None, :length], query, far.table.keys[:, :length].mT)
    peak = torch.maximum(logits.amax(-1), estimate[1])
    weights = logits.sub_(peak[..., None]).mul_(LOG2E).exp2_()
    marks = firsts[:, None].expand(-1, probes, -1)
    weights.scatter_(2, marks, -weights.gather(2, marks))
    rows = torch.arange(heads * length, device=query.device, dtype=torch.int32).view(heads, length).repeat(1, probes)
    bags = marks + length * torch.arange(heads * probes, device=query.device).view(heads, probes, 1)
    values = F.pad(far.table.values[:, :length], (0, 1), value=1.0).flatten(0, 1)
    gains = F.embedding_bag(
        rows.flatten(), values, bags.flatten().int(), mode="sum", per_sample_weights=weights.flatten()
    )
    gains = gains.unflatten(0, marks.shape)

    base = (F.pad(estimate[0], (0, 1), value=1.0) * (estimate[1] - peak).exp()[..., None])[:, :, None]
    tried, exact = (x[..., :-1] / x[..., -1:] for x in (base + refined @ gains, base + gains.sum(2, keepdim=True)))
    cost = (refined @ _prices(far)[:, None, :, None])[..., 0] / far.key.shape[1]
    return Trial((tried - exact).square().sum((1, 3)), exact.square().sum((1, 3)), cost.clamp(max=1).mean(1))


def attend_far(
    call: Call, query: Tensor, near: Partial | None, far: Far, thresholds: Tensor, budget: int | None, fallback: bool
) -> Tensor:
    """The output over the `near` keys, already attended, and the far ones. No query affects another's."""
    clusters, length, triton = far.clusters, far.key.shape[1], gpu.chosen(backends.current(), query, far.value)
    coarse = attend_flat(query, clusters.keys, clusters.values, clusters.bias)
    with torch.no_grad():
        scores = _scores(query, clusters, _with_near(near, coarse))
        scores.offsets.sub_(thresholds.clamp(min=1e-30).log()[:, None])
        limit = length if fallback else math.inf  # beyond it, exact attention is cheaper
        routes, exact, refined = choose(scores, _prices(far), clusters.sizes, budget, limit, triton)
        del scores
    shift = coarse[1].detach()
    sums, totals = routed_sums(query, far.table, clusters.sizes, shift, routes, half=call.query.element_size() < 4)
    weight = (coarse[1] - shift).exp()  # one, with a gradient
    totals = totals + weight
    # Out of range, a total shows that the sums have saturated or that rounding has swamped them.
    exact |= (totals > SATURATED) | (totals < 0.1)
    totals = totals.masked_fill(exact, 1)
    result = torch.addcmul(sums, coarse[0], weight[..., None]).div_(totals[..., None]), shift + totals.log()
    result = exact_where(exact, query, far.key, far.value, result, triton)
    if (usage := call.extras.usage) is not None:
        usage.queries += exact.numel()
        usage.exact_queries += int(exact.sum())
        usage.keys += int(torch.where(exact, length, refined.long() + clusters.sizes.shape[1]).sum())
        usage.visible_keys += exact.numel() * length
    return _with_near(near, result)[0]
