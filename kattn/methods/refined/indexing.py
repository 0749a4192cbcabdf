"""From keys to an `Index`, for a sample of one row's queries [N, M, D], which come scaled."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kattn.approx.kmeans import sample, spread
from kattn.backends.index import CLUSTER, Index, Metric, Summary, Table
from kattn.methods.refined import tuning
from kattn.ops.clusters import cluster
from kattn.runtime import widen

_HUGE = 1e6


def some_of(x: Tensor, count: int = tuning.TOKENS) -> Tensor:
    return widen(x[:, sample(x.shape[1], count, x.device)])  # index_select would first copy a strided tensor whole


@torch.no_grad()
def new_table(kind: Any, queries: Tensor, key: Tensor, value: Tensor, tolerance: float) -> Table:
    """An empty table for such tokens, of 16 bits if its rounding is a small part of `tolerance`."""
    if not kind.rounds or tolerance < tuning.LEAST_NARROW:
        return kind(key, value)
    key, value = some_of(key), some_of(value)
    centre = key.mean(1)
    sizes = queries.norm(dim=2).nan_to_num(0, 0).amax(1) * (key - centre[:, None]).norm(dim=2).amax(1)
    if not sizes.amax() * tuning.ROUNDING <= tolerance / 2:
        return kind(key, value)
    return kind(key, value, (centre, value.amin(1).clamp(min=0) + value.amax(1).clamp(max=0)))  # a sink's stays small


class Clusters(NamedTuple):
    """What an `Index` is made of."""

    order: Tensor
    keys: Tensor  # of the landmarks
    values: Tensor
    bias: Tensor
    risk: Tensor
    directions: Tensor  # [N, D, D]: the gauge's keys
    offsets: Tensor  # and its bias


def harmless(queries: Tensor) -> Tensor:
    """Or one bad query would spoil the others."""
    return queries.nan_to_num(0, 0, 0).clamp(-_HUGE, _HUGE)


def describe(
    queries: Tensor,
    key: Tensor,
    value: Tensor,
    cluster: Callable[[Tensor, Tensor, Metric], tuple[Tensor, Summary]],
    counts: Tensor | None = None,
    margin: float = 1.0,
) -> Clusters:
    """The clusters of the keys, or of the first `counts` [N, 1] of them. `margin` scales an ordinary cluster's."""
    queries = harmless(queries)
    mean = queries.mean(1, keepdim=True)
    residuals = queries - mean
    covariance = residuals.mT @ residuals / queries.shape[1]
    size = (covariance.diagonal(dim1=1, dim2=2)[:, None] + 1e-4 * mean.square()).mean(2, keepdim=True) + 1e-20
    sphere = size * torch.eye(key.shape[2], device=key.device)
    root = torch.linalg.cholesky_ex(covariance.add(sphere, alpha=tuning.RIDGE))[0]
    heads = torch.arange(len(key), device=key.device)[:, None]
    some, pairs = (
        sample(key.shape[1] // n, tuning.TOKENS, key.device)[None]
        if counts is None
        else spread(counts // n, tuning.TOKENS)
        for n in (1, 2)
    )
    with torch.no_grad():
        keys, values = widen(key[heads, some]) @ root, widen(value[heads, some])
        key_size, value_size = ((x - x.mean(1, keepdim=True)).norm(dim=(1, 2)) for x in (keys, values))
        value_weight = (tuning.VALUE_WEIGHT**0.5 * key_size / value_size).nan_to_num(0, 0)
    order, summary = cluster(key, value, Metric(mean[:, 0], root, values.mean(1), value_weight))
    bias = summary.bias + (tuning.LIFT * summary.variance).clamp(max=tuning.MOST_LIFT)
    with torch.no_grad():
        gaps = widen(key[heads, order[heads, 2 * pairs]]) - key[heads, order[heads, 2 * pairs + 1]]
        directions = _directions(covariance, sphere, gaps)
        figures = _risk(summary, margin), directions, -(directions @ mean.mT)[..., 0]
    return Clusters(order, summary.keys, summary.values, bias, *figures)


def extend(
    index: Index | None, like: Table, queries: Tensor, key: Tensor, value: Tensor, room: int, scouts: int
) -> tuple[Index, Tensor]:
    """`index`, whose tables grow in place, with further keys; and their order there.

    It expects `room` keys in all. A new one keeps the first `scouts` of them as its scouts.
    """
    found = describe(queries, key, value, functools.partial(cluster, like=like))
    members, landmarks = (like.empty(room), like.empty()) if index is None else (index.members, index.landmarks)
    members.append(key, value, order=found.order)
    landmarks.append(found.keys, found.values, found.bias)
    with torch.no_grad():
        risk = found.risk if index is None else torch.cat([index.risk, found.risk], 2)
        gauge = like.empty(key.shape[2], centred=False)
        gauge.append(found.directions, found.values[:, :1].expand(-1, key.shape[2], -1), found.offsets)
        kept = (
            _scouts(like, key, found.order, risk[:, 0], scouts, value.shape[2])
            if index is None
            else (index.scouts, index.labels)
        )
    return Index(members, landmarks, risk, gauge, tuning.STRANGE, *kept), found.order


def _risk(summary: Summary, margin: float) -> Tensor:
    farthest = summary.most_variance.sqrt()
    deviation = summary.mean_variance ** ((1 - tuning.STRAY) / 2) * farthest**tuning.STRAY
    base = (deviation.clamp(max=tuning.TIGHT) * summary.value_variance).clamp(min=1e-36).log() / 2
    slope = margin * (tuning.SLOPE * deviation - tuning.SLACK)
    slope = slope.add((farthest - tuning.KNEE).relu(), alpha=tuning.STEEP)
    typical = summary.mean_variance.masked_fill(summary.bias == -math.inf, math.nan).nanmedian(1, keepdim=True).values
    stray = summary.most_variance - tuning.OUTLIER * typical.nan_to_num()
    slope = slope.add(stray.relu().sqrt(), alpha=tuning.REACH)
    return torch.stack([base, slope, margin * (tuning.BEND * deviation + tuning.ALARM)], 1)


def _directions(covariance: Tensor, sphere: Tensor, gaps: Tensor) -> Tensor:
    """A query is unusual if it lies along the `gaps` within clusters, or where other queries do not."""
    root = torch.linalg.cholesky_ex(covariance.add(sphere, alpha=tuning.RARITY_RIDGE))[0]
    eye = torch.eye(root.shape[2], dtype=root.dtype, device=root.device).expand_as(root)
    whitener = torch.linalg.solve_triangular(root, eye, upper=False)  # cholesky_inverse would wait for a GPU
    forms = torch.stack([gaps.mT @ gaps, whitener.mT @ whitener])
    forms /= (forms * covariance.add(sphere, alpha=1e-3)).sum((2, 3), keepdim=True).clamp(min=1e-30)
    return torch.linalg.cholesky_ex(torch.lerp(forms[0], forms[1], tuning.RARITY))[0].mT


def _scouts(like: Table, key: Tensor, order: Tensor, sizes: Tensor, count: int, width: int) -> tuple[Table, Tensor]:
    """The first `count` keys, each with its cluster's size of error; and their clusters."""
    labels = torch.empty_like(order, dtype=torch.int32)
    labels.scatter_(
        1, order.long(), (torch.arange(order.shape[1], device=key.device) // CLUSTER).int().expand_as(order)
    )
    table, labels = like.empty(count), labels[:, :count].contiguous()
    table.append(
        key[:, :count], key.new_zeros(width).expand(*labels.shape, -1), sizes.gather(1, labels.long()) + tuning.SCOUTING
    )
    return table, labels
