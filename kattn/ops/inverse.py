"""The iteration for a pseudo-inverse of Xiong et al. 2021."""

from typing import Any

import torch
from torch import Tensor

from kattn.ops.eager import kernels_for
from kattn.runtime import needs_grad


def inverse(matrix: Tensor, start: Tensor, iterations: int) -> Tensor:
    """Z ← Z (13 I - A Z (15 I - A Z (7 I - A Z))) / 4, for A = `matrix` [N, m, n], from Z = `start` [N, n, m]."""
    kernels = kernels_for("inverse", matrix, start, has_backward=True, iterations=iterations)
    if hasattr(kernels, "backward") and needs_grad(matrix, start):
        return _Inverse.apply(matrix, start, iterations, kernels)
    return kernels.forward(matrix, start, iterations)


class _Inverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor, start: Tensor, iterations: int, kernels: Any) -> Tensor:
        ctx.save_for_backward(matrix, start)
        ctx.iterations, ctx.kernels = iterations, kernels
        return kernels.forward(matrix, start, iterations)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_start, grad_matrix = ctx.kernels.backward(*ctx.saved_tensors, ctx.iterations, grad)
        return grad_matrix, grad_start, None, None
