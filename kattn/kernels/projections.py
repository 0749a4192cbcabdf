"""Random projections. Each draw has its own generator, so the global one is left alone."""

import functools

import numpy as np
import torch
from torch import Tensor

from kattn.ops.runtime import opaque


def orthogonal_gaussian(rows: int, dim: int, seed: int, draw: int = 0) -> Tensor:
    """[rows, dim], fp32, on the CPU. Each row is standard normal; each block of `dim` rows is orthogonal.

    Yu et al. 2016, "Orthogonal Random Features".
    """
    rng = np.random.default_rng([seed, draw])
    q, r = torch.linalg.qr(torch.from_numpy(rng.standard_normal((-(-rows // dim), dim, dim))))
    # Without R's signs, Q is not uniform over rotations and the kernel estimate is biased.
    directions = (q * r.diagonal(dim1=1, dim2=2).sign()[:, None]).mT.flatten(0, 1)[:rows]
    return (directions * torch.from_numpy(np.sqrt(rng.chisquare(dim, (rows, 1))))).float()


@functools.lru_cache(maxsize=64)
def _cached(rows: int, dim: int, seed: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    return orthogonal_gaussian(rows, dim, seed).to(device, dtype)


@opaque(lambda rows, dim, seed, device, dtype: torch.empty(rows, dim, device=device, dtype=dtype))
def seeded_projections(rows: int, dim: int, seed: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """`orthogonal_gaussian` without paying for a QR on every call."""
    return _cached(rows, dim, seed, device, dtype).clone()
