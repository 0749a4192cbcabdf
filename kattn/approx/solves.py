"""Inverses of landmark matrices."""

from typing import Any

import torch
from torch import Tensor

from kattn.ops.inverse import inverse


def iterative_pinv(matrix: Tensor, iterations: int) -> Tensor:
    """The pseudo-inverse of each non-negative matrix in [..., m, n], by the iteration of Xiong et al. 2021.

    It starts from Z = Aᵀ / (‖A‖₁ ‖A‖∞), each matrix with its own norms.
    """
    a = matrix.flatten(0, -3)
    norms = a.sum(1).amax(1) * a.sum(2).amax(1)
    start = a.mT / torch.where(norms > 0, norms, 1)[:, None, None]
    return inverse(a, start, iterations).unflatten(0, matrix.shape[:-2])


def regularised_inverse(matrix: Tensor, solve: str, floor: Tensor, power: float = 1.0) -> Tensor:
    """Each symmetric, positive semi-definite matrix in [..., m, m] to the power -`power`.

    "ridge" adds `floor` [...] to the eigenvalues, and "truncated" drops those below it.
    """
    if solve == "truncated":
        return _TruncatedPower.apply(matrix, floor.detach(), power)
    matrix = matrix + floor[..., None, None] * torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    return torch.linalg.inv_ex(matrix)[0] if power == 1 else _TruncatedPower.apply(matrix, floor.detach() / 2, power)


class _TruncatedPower(torch.autograd.Function):
    """Autograd's way through eigh divides by gaps between eigenvalues, and a landmark matrix has many equal ones."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, floor: Tensor, power: float) -> Tensor:
        values, vectors = torch.linalg.eigh(matrix.nan_to_num(0, 0, 0))  # or one bad row would stop the whole batch
        kept = values > floor[..., None]
        powers = torch.where(kept, values**-power, 0)
        ctx.save_for_backward(values, vectors, powers, torch.where(kept, -power * powers / values, 0))
        return vectors * powers[..., None, :] @ vectors.mT

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        values, vectors, powers, slopes = ctx.saved_tensors
        gaps = values[..., None] - values[..., None, :]
        apart = gaps.abs() > torch.finfo(gaps.dtype).eps ** 0.5 * values[..., None].abs()
        quotients = torch.where(apart, (powers[..., None] - powers[..., None, :]) / gaps, slopes[..., None])
        return vectors @ (quotients * (vectors.mT @ grad @ vectors)) @ vectors.mT, None, None
