"""Random projections: rows that are each standard normal, and differ in how they depend on one another.

Each draw has its own generator, so the global one is left alone.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from kattn.runtime import opaque


def _independent(rows: int, dim: int, rng: np.random.Generator) -> Tensor:
    return torch.from_numpy(rng.standard_normal((rows, dim)))


def _orthogonal(rows: int, dim: int, rng: np.random.Generator) -> Tensor:
    """Each block of `dim` rows is orthogonal: Yu et al. 2016, "Orthogonal Random Features"."""
    q, r = torch.linalg.qr(torch.from_numpy(rng.standard_normal((-(-rows // dim), dim, min(rows, dim)))))
    # Without R's signs, Q is not uniform over rotations and the kernel estimate is biased.
    directions = (q * r.diagonal(dim1=1, dim2=2).sign()[:, None]).mT.flatten(0, 1)[:rows]
    return directions * _lengths(rows, dim, rng)


def _sobol(rows: int, dim: int, rng: np.random.Generator) -> Tensor:
    """Scrambled quasi-Monte Carlo points: Yang et al. 2014, "Quasi-Monte Carlo Feature Maps"."""
    engine = torch.quasirandom.SobolEngine
    if dim > engine.MAXDIM:
        raise ValueError(f"Sobol points have at most {engine.MAXDIM} dimensions, not {dim}")
    with torch.device("cpu"):
        points = engine(dim, scramble=True, seed=int(rng.integers(2**62))).draw(rows, dtype=torch.float64)
    return torch.special.ndtri(points.clamp(2**-31, 1 - 2**-31))


def _fastfood(rows: int, dim: int, rng: np.random.Generator) -> Tensor:
    """Blocks S H G Π H B: Le et al. 2013, "Fastfood". Written out, as one product beats a transform in Python."""
    size = 1 << (dim - 1).bit_length()
    blocks = -(-rows // size)
    hadamard = _hadamard(torch.eye(min(rows, size), size, dtype=torch.float64, device="cpu"))
    gaussian = _independent(blocks, size, rng)
    order = torch.from_numpy(rng.permuted(np.tile(np.arange(size), (blocks, 1)), axis=1))
    signs = torch.from_numpy(rng.choice([-1.0, 1.0], (blocks, 1, size)))
    mixed = _hadamard(torch.take_along_dim(hadamard * gaussian[:, None], order[:, None], 2)) * signs
    return (torch.nn.functional.normalize(mixed.flatten(0, 1)[:rows]) * _lengths(rows, size, rng))[:, :dim]


def _hadamard(x: Tensor) -> Tensor:
    for level in range(x.shape[-1].bit_length() - 1):
        first, second = x.unflatten(-1, (-1, 2, 1 << level)).unbind(-2)
        x = torch.stack([first + second, first - second], -2).flatten(-3)
    return x


def _lengths(rows: int, dim: int, rng: np.random.Generator) -> Tensor:
    return torch.from_numpy(np.sqrt(rng.chisquare(dim, (rows, 1))))


PROJECTIONS: dict[str, Callable[[int, int, np.random.Generator], Tensor]] = {
    "orthogonal": _orthogonal,
    "gaussian": _independent,
    "sobol": _sobol,
    "fastfood": _fastfood,
}


def draw_projections(kind: str, rows: int, dim: int, seed: int, draw: int = 0) -> Tensor:
    """[rows, dim], fp32, on the CPU."""
    return PROJECTIONS[kind](rows, dim, np.random.default_rng([seed, draw])).float().contiguous()


@functools.lru_cache(maxsize=64)
def _cached(kind: str, rows: int, dim: int, seed: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    return draw_projections(kind, rows, dim, seed).to(device, dtype)


@opaque(lambda kind, rows, dim, seed, device, dtype: torch.empty(rows, dim, device=device, dtype=dtype))
def seeded_projections(kind: str, rows: int, dim: int, seed: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """`draw_projections` without paying for a draw on every call."""
    return _cached(kind, rows, dim, seed, device, dtype).clone()
