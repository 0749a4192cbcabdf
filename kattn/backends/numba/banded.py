"""`banded`, in fp32."""

from torch import Tensor

from kattn.backends.numba.attend import by_row
from kattn.backends.numba.attention import Near
from kattn.backends.numba.tables import Table


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    start: Tensor,
    stop: Tensor,
    width: int,
    first: int,
    scale: float,
) -> tuple[Tensor, Tensor]:
    start, stop = (x.clamp(0, key.shape[2]).int().contiguous() for x in (start, stop))

    def reach(b: int, table: Table) -> Near:
        return Near(table.blocks, start[b].data_ptr(), stop[b].data_ptr(), 0, 0, first)

    return by_row(query, key, value, bias, scale, reach)
