"""Ways to pick landmarks among points [N, L, D], given a kernel. Each returns positions [N, count], for count < L."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from kattn.runtime import group_rows

Kernel = Callable[[Tensor, Tensor], Tensor]
"""[N, a, D] and [N, b, D] to [N, a, b]."""


def _uniform(points: Tensor, count: int, _: Kernel, rng: np.random.Generator) -> Tensor:
    return torch.from_numpy(rng.choice(points.shape[1], count, replace=False)).to(points.device).expand(len(points), -1)


def _farthest(points: Tensor, count: int, kernel: Kernel, rng: np.random.Generator) -> Tensor:
    """Each is the point farthest from those before it: Gonzalez 1985."""
    picks, squares = [_uniform(points, 1, kernel, rng)], points.square().sum(-1)
    nearest = torch.full_like(squares, math.inf)
    while len(picks) < count:
        distances = squares + squares.gather(1, picks[-1]) - 2 * (group_rows(points, picks[-1]) @ points.mT)[:, 0]
        nearest = torch.minimum(nearest, distances)
        picks.append(nearest.argmax(1, keepdim=True))
    return torch.cat(picks, 1)


def _leverage(points: Tensor, count: int, kernel: Kernel, rng: np.random.Generator) -> Tensor:
    """A sample by ridge leverage scores, estimated from a uniform one: Musco and Musco 2017."""
    pilot, rank = group_rows(points, _uniform(points, count, kernel, rng)), max(count // 4, 1)
    inner, diagonal = kernel(pilot, pilot).nan_to_num(), _diagonal(points, kernel)
    ridge = torch.linalg.eigvalsh(inner)[:, :-rank].sum(1) / rank + 1e-3 * diagonal.mean(1)
    root = torch.linalg.cholesky_ex(inner + ridge[:, None, None] * torch.eye(count, device=points.device))[0]
    columns = (torch.linalg.solve_triangular(root, kernel(pilot, part), upper=False) for part in points.split(4096, 1))
    explained = torch.cat([part.square().sum(1) for part in columns], 1)
    return _race((diagonal - explained).maximum(1e-6 * diagonal), rng).topk(count).indices


def _cholesky(points: Tensor, count: int, kernel: Kernel, rng: np.random.Generator, random: bool = False) -> Tensor:
    """Pivots of a partial Cholesky factorisation: the largest residual, or one drawn by it (Chen et al. 2022)."""
    residual, picks = _diagonal(points, kernel), points.new_empty(len(points), count, dtype=torch.long)
    noise = 100 * torch.finfo(points.dtype).eps * residual.amax(1, keepdim=True)
    factor = points.new_zeros(len(points), count, points.shape[1])
    for n in range(count):
        # The first is drawn even when greedy, as most kernels have the same residual everywhere then.
        picks[:, n, None] = pick = (_race(residual, rng) if random or n == 0 else residual).argmax(1, keepdim=True)
        known = torch.take_along_dim(factor[:, :n], pick[:, None], 2).mT @ factor[:, :n]
        row = (kernel(group_rows(points, pick), points) - known)[:, 0]
        pivot = row.gather(1, pick)
        factor[:, n] = torch.where(pivot > noise, row * pivot.rsqrt(), 0)
        residual = (residual - factor[:, n].square()).scatter(1, pick, -math.inf)
    return picks


def _random_cholesky(points: Tensor, count: int, kernel: Kernel, rng: np.random.Generator) -> Tensor:
    return _cholesky(points, count, kernel, rng, random=True)


def _race(weights: Tensor, rng: np.random.Generator) -> Tensor:
    """Scores whose largest are a sample by `weights`, without replacement."""
    return weights / torch.from_numpy(rng.exponential(size=weights.shape[1])).to(weights)


def _diagonal(points: Tensor, kernel: Kernel) -> Tensor:
    return torch.cat([kernel(part, part).diagonal(dim1=1, dim2=2) for part in points.split(64, 1)], 1)


PICKERS = {
    "uniform": _uniform,
    "farthest": _farthest,
    "leverage": _leverage,
    "cholesky": _cholesky,
    "rpcholesky": _random_cholesky,
}
CHOICES = ("segments", "kmeans", *PICKERS, "learned")


@torch.no_grad()
def pick(choice: str, points: Tensor, count: int, kernel: Kernel, seed: int) -> Tensor:
    return PICKERS[choice](points, count, kernel, np.random.default_rng(seed))  # type: ignore[operator]
