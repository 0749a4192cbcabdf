"""Products of rows with columns, as k-means and the kernel functions need them."""

from torch import Tensor


def linear(rows: Tensor, columns: Tensor, offsets: Tensor | None = None) -> Tensor:
    """rows columnsᵀ + offsets for [N, m, D], [N, n, D] and [N, n]."""
    return rows @ columns.mT if offsets is None else (rows @ columns.mT).add_(offsets[:, None])
