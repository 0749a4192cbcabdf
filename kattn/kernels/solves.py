"""Inverses of landmark matrices."""

import torch
from torch import Tensor


def iterative_pinv(matrix: Tensor, iterations: int) -> Tensor:
    """The pseudo-inverse of each non-negative matrix in [..., m, n], by the iteration of Xiong et al. 2021:

    Z ← Z (13 I - A Z (15 I - A Z (7 I - A Z))) / 4, from Z = Aᵀ / (‖A‖₁ ‖A‖∞), each matrix with its own norms.
    """
    a = matrix.flatten(0, -3)
    norms = a.sum(1).amax(1) * a.sum(2).amax(1)
    z = a.mT / torch.where(norms > 0, norms, 1)[:, None, None]
    eye = torch.eye(a.shape[1], dtype=a.dtype, device=a.device)
    seven = 7 * eye
    for _ in range(iterations):
        az = torch.bmm(a, z)
        inner = torch.baddbmm(eye, az, seven - az, beta=15, alpha=-1)
        z = torch.bmm(z, torch.baddbmm(eye, az, inner, beta=13 / 4, alpha=-1 / 4))
    return z.unflatten(0, matrix.shape[:-2])
