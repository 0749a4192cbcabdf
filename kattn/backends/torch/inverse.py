"""`inverse`, whose gradient is autograd's."""

import torch
from torch import Tensor


def forward(matrix: Tensor, start: Tensor, iterations: int) -> Tensor:
    eye, z = torch.eye(matrix.shape[1], dtype=matrix.dtype, device=matrix.device), start
    seven = 7 * eye
    for _ in range(iterations):
        az = torch.bmm(matrix, z)
        inner = torch.baddbmm(eye, az, seven - az, beta=15, alpha=-1)
        z = torch.bmm(z, torch.baddbmm(eye, az, inner, beta=13 / 4, alpha=-1 / 4))
    return z
