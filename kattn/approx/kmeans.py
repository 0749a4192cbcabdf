"""Lloyd's k-means, for a batch of point sets."""

import functools

import numpy as np
import torch
from torch import Tensor

from kattn.ops.groups import group_means
from kattn.ops.linear import greatest


def sample(length: int, count: int, device: torch.device, seed: int = 0) -> Tensor:
    """Up to `count` positions, one at random from each equal stretch: even, yet in step with no pattern."""
    return torch.from_numpy(_places(length, count, seed).copy()).to(device, non_blocking=device.type == "cuda")


@functools.lru_cache(256)
def _places(length: int, count: int, seed: int) -> np.ndarray:
    edges = np.linspace(0, length, min(count, length) + 1).astype(np.int64)
    return np.random.default_rng(seed).integers(edges[:-1], edges[1:])


def spread(lengths: Tensor, count: int) -> Tensor:
    """`sample` for `lengths` [N, 1] that stay on their device. Where they are under `count`, positions repeat."""
    steps = torch.arange(count, device=lengths.device)
    jitter = (steps * steps * 40503 + steps * 25033) % 2**16  # a fraction of a step, with no short period
    return (steps * 2**16 + jitter) * lengths // (count * 2**16)


def metric_root(others: Tensor) -> Tensor:
    """[..., D, D]: distances between points times this tell how their products with `others` [..., L, D] differ.

    A little of every direction is added, for the sake of the rare one that looks where few others do.
    """
    others = others - others.mean(-2, keepdim=True)
    covariance = others.mT @ others / others.shape[-2]
    size = 0.3 * covariance.diagonal(dim1=-2, dim2=-1).mean(-1)[..., None, None] + 1e-12
    return torch.linalg.cholesky_ex(covariance + size * torch.eye(others.shape[-1], device=others.device))[0]


@torch.no_grad()
def kmeans(points: Tensor, count: int, metric: Tensor | None, iterations: int, seed: int = 0) -> Tensor:
    """Labels [N, L] below `count` for `points` [N, L, D], by the distance (x - c)ᵀ metric (x - c)."""
    centres = points[:, sample(points.shape[1], count, points.device, seed)]
    for step in range(iterations - 1):
        half = points[:, step % 2 :: 2]  # as good as all of them for moving the centres
        means, sizes = group_means(half, nearest(half, centres, metric), count)
        centres = torch.where(sizes > 0, means, centres)
    return nearest(points, centres, metric)


@torch.no_grad()
def nearest(points: Tensor, centres: Tensor, metric: Tensor | None = None) -> Tensor:
    pulled = centres if metric is None else centres @ metric
    return greatest(points, pulled, torch.linalg.vecdot(pulled, centres).mul_(-0.5))
