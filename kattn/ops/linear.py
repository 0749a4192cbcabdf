"""Products of rows with columns, as k-means and the kernel functions need them."""

from torch import Tensor

from kattn import backends
from kattn.runtime import can_branch, needs_grad


def linear(rows: Tensor, columns: Tensor, offsets: Tensor | None = None) -> Tensor:
    """rows columnsᵀ + offsets for [N, m, D], [N, n, D] and [N, n]."""
    name = backends.current() if can_branch(rows) and not needs_grad(rows, columns) else "torch"
    return backends.find("linear", name, rows, columns, columns).forward(rows, columns, offsets)
