"""Products of rows with columns, as k-means and the kernel functions need them."""

from torch import Tensor

from kattn.ops.eager import kernels_for


def linear(rows: Tensor, columns: Tensor, offsets: Tensor | None = None) -> Tensor:
    """rows columnsᵀ + offsets for [N, m, D], [N, n, D] and [N, n]."""
    return kernels_for("linear", rows, columns).forward(rows, columns, offsets)


def greatest(rows: Tensor, columns: Tensor, offsets: Tensor) -> Tensor:
    """[N, m]: where each row of `linear` is greatest, without storing it."""
    return kernels_for("nearest", rows, columns).forward(rows, columns, offsets)
