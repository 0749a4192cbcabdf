"""Clusters of keys, each summarised as one landmark for a given population of queries.

Logits are plain products here: the queries come scaled.
"""

import dataclasses
import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from kattn.approx.kmeans import kmeans, sample
from kattn.ops.groups import group_rows, group_softmax, group_sums
from kattn.ops.routed import Table

_BY_CLUSTER = ("keys", "values", "bias", "sizes", "variance", "value_spread")


@dataclass(frozen=True)
class Clusters:
    """C clusters for each of N heads."""

    keys: Tensor  # [N, C, D]
    values: Tensor  # [N, C, Dv]
    bias: Tensor  # [N, C]; minus infinity for an empty cluster
    sizes: Tensor  # [N, C]
    variance: Tensor  # [N, C]: of the logits within the cluster, for a typical query
    value_spread: Tensor  # [N, C]: mean squared distance of its values from the mean of all
    query_mean: Tensor  # [N, 1, D]
    scatter: Tensor  # [N, D, D]: δᵀ scatter δ is a query's variance over a typical one's, for δ = query - query_mean

    @staticmethod
    def joined(parts: list["Clusters"]) -> "Clusters":
        """The clusters of consecutive keys as one set."""
        joined = {name: torch.cat([getattr(part, name) for part in parts], 1) for name in _BY_CLUSTER}
        return dataclasses.replace(parts[-1], **joined)

    def first(self, count: int, latest: "Clusters") -> "Clusters":
        """A view of the first `count`, for the queries that `latest` describes."""
        return dataclasses.replace(latest, **{name: getattr(self, name)[:, :count] for name in _BY_CLUSTER})


def cluster_keys(queries: Tensor, key: Tensor, value: Tensor, count: int) -> tuple[Clusters, Table]:
    """Cluster `key` [N, L, D] so that logits vary little within a cluster for queries like `queries` [N, M, D].

    A landmark is its cluster as the mean query attends to it. So it is exact for that query, and errs only by how
    others differ from it, which is also the metric of the clustering. Gradients flow with the labels held fixed.
    """
    mean = queries.mean(1, keepdim=True)
    residuals = queries - mean
    metric = residuals.mT @ residuals / queries.shape[1]
    with torch.no_grad():
        # A little of every direction, for the sake of the rare query that looks where few others do.
        size = metric.diagonal(dim1=1, dim2=2).mean(1).clamp(min=1e-20)[:, None, None]
        sphere = size * torch.eye(key.shape[2], device=key.device)
        labels = kmeans(
            key - key.mean(1, keepdim=True), count, metric + 0.05 * mean.mT @ mean + 0.3 * sphere, iterations=3
        )
        sizes = group_sums(torch.ones_like(labels), labels, count)

    logits = (key @ mean.mT)[..., 0]
    weights, mass = group_softmax(logits, labels, count)
    keys, values = (group_sums(weights[..., None] * x, labels, count) for x in (key, value))
    offsets = key - group_rows(keys, labels)
    spread = torch.linalg.vecdot(offsets @ metric, offsets)
    # Spread raises a cluster's true weight. The cap keeps the landmark safe to subtract from it.
    lift = (0.3 * group_sums(spread * weights, labels, count)).clamp(max=1.5)
    bias = (mass + lift - (keys @ mean.mT)[..., 0]).masked_fill(sizes == 0, -math.inf)

    with torch.no_grad():
        # A query is unusual if it lies along what the clusters leave out, or where other queries do not.
        some = offsets[:, sample(key.shape[1], 512, key.device)]
        forms = torch.stack([some.mT @ some, torch.linalg.inv_ex(metric + 1e-3 * sphere)[0]])
        forms /= (forms * metric).sum((2, 3), keepdim=True).clamp(min=1e-20)
        scatter = torch.lerp(forms[0], forms[1], 0.25)
        distances = torch.linalg.vector_norm(value - value.mean(1, keepdim=True), dim=-1).square()
        variance, value_spread = (group_sums(x, labels, count) / sizes.clamp(min=1) for x in (spread, distances))
        # One stray key can be all that a query wants from a cluster, and the mean would hide it.
        variance = (
            variance.clamp(min=0).sqrt() * torch.zeros_like(variance).scatter_reduce_(1, labels, spread, "amax").sqrt()
        )
        own = torch.arange(count, device=key.device).expand_as(sizes)
        order = torch.cat([own, labels], 1).argsort(dim=1, stable=True)
    clusters = Clusters(keys, values, bias, sizes, variance, value_spread, mean.detach(), scatter)
    columns = ((keys, key), (values, value), (bias, torch.zeros_like(logits)))
    return clusters, Table(*(group_rows(torch.cat(column, 1), order) for column in columns))


@torch.no_grad()
def has_structure(queries: Tensor, key: Tensor) -> Tensor:
    """[N]: whether keys have closer neighbours than Gaussian noise has, as the queries see them. Nearly free."""
    queries, key = queries[:, sample(queries.shape[1], 128, key.device)], key[:, sample(key.shape[1], 256, key.device)]
    return _isolation(queries, key) < 0.85 * _noise_isolation(queries.shape[1], *key.shape[1:])


def _isolation(queries: Tensor, key: Tensor) -> Tensor:
    logits = (key - key.mean(1, keepdim=True)) @ (queries - queries.mean(1, keepdim=True)).mT
    gram = logits @ logits.mT
    norms = gram.diagonal(dim1=1, dim2=2)
    distances = torch.add(norms[:, None], gram, alpha=-2)
    distances.diagonal(dim1=1, dim2=2).fill_(math.inf)
    return (distances.amin(-1) + norms).mean(-1) / (2 * norms.mean(-1)).clamp(min=1e-30)


@functools.cache
def _noise_isolation(queries: int, keys: int, dim: int) -> float:
    noise = torch.randn(2, queries + keys, dim, generator=torch.Generator().manual_seed(0), device="cpu")
    return float(_isolation(*noise.split([queries, keys], 1)).mean())
