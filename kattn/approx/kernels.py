"""Kernels between [N, a, D] and [N, b, D], and the spectra of those that depend only on x - y."""

import math

import numpy as np
import torch
from torch import Tensor

from kattn.ops.linear import linear
from kattn.runtime import LOG2E, tile_elements

SHIFT_INVARIANT = ("rbf", "laplacian", "matern", "cauchy")
MATERN_ORDERS = (0.5, 1.5, 2.5)


def rbf(x: Tensor, y: Tensor, gamma: float) -> Tensor:
    """exp(-γ ‖x - y‖²). Centre the points first, or their size will swamp their distances."""
    return _negative_squares(x, y, gamma * LOG2E).exp2()


def laplacian(x: Tensor, y: Tensor, gamma: float) -> Tensor:
    """exp(-γ ‖x - y‖₁)"""
    return (torch.cdist(x, y, 1) * -gamma).exp()


def matern(x: Tensor, y: Tensor, gamma: float, nu: float) -> Tensor:
    """With length scale 1/√(2γ), so that it tends to `rbf` as ν grows."""
    # At ν = 1/2 the kernel has a kink, and would magnify the rounding of a distance near zero.
    exactly = "donot_use_mm_for_euclid_dist" if nu == 0.5 else "use_mm_for_euclid_dist"
    r = torch.cdist(x, y, compute_mode=exactly) * math.sqrt(4 * nu * gamma)
    return (1 + (nu > 1) * r + (nu > 2) * r.square() / 3) * (-r).exp()


def cauchy(x: Tensor, y: Tensor, gamma: float) -> Tensor:
    """∏ 1 / (1 + γ (x_d - y_d)²)"""
    rows = max(tile_elements(x.device) // y.numel(), 1)
    parts = [((part[..., None, :] - y[..., None, :, :]).square() * gamma).log1p().sum(-1) for part in x.split(rows, -2)]
    return (-torch.cat(parts, -2)).exp()


def polynomial(x: Tensor, y: Tensor, gamma: float, degree: int, coef0: float) -> Tensor:
    """(γ x·y + coef0) ^ degree"""
    return (linear(x, y) * gamma + coef0) ** degree


def _negative_squares(x: Tensor, y: Tensor, factor: float) -> Tensor:
    own, others = (torch.linalg.vector_norm(z, dim=-1).square() * -factor for z in (x, y))
    return linear(x, y * (2 * factor), others).add_(own[..., None]).clamp_(max=0)


def spectrum(kernel: str, normal: Tensor, gamma: float, nu: float, seed: int) -> Tensor:
    """Frequencies w with E cos(w·(x - y)) = k(x, y), from standard normal rows, whose dependence they keep."""
    if kernel == "rbf":
        return normal * math.sqrt(2 * gamma)
    if kernel == "matern":  # Student's t
        squares = np.random.default_rng([seed, 1]).chisquare(2 * nu, (len(normal), 1))
        return normal * torch.from_numpy(4 * nu * gamma / squares).sqrt()
    tail = torch.special.ndtr(-normal.abs())
    if kernel == "laplacian":  # Cauchy, in each dimension
        return normal.sign() * gamma / (math.pi * tail).tan()
    return normal.sign() * -math.sqrt(gamma) * (2 * tail).log()  # Laplace, in each dimension
