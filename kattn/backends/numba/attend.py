"""`attend`, in fp32."""

from collections.abc import Callable

from torch import Tensor

from kattn.backends.numba.attention import Near, attend
from kattn.backends.numba.tables import Table
from kattn.runtime import fresh


def by_row(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float, reach: Callable[[int, Table], Near]
) -> tuple[Tensor, Tensor]:
    """`reach` says which keys the queries of a row of the batch see."""
    batch, heads, length, _ = query.shape
    out = fresh(batch, heads, length, value.shape[3])
    notes, table = out.new_empty(batch, heads, length, 2), Table(key[0], value[0])
    for b in range(batch):
        table.truncate(0)
        table.append(key[b], value[b], None if bias is None else bias[b % len(bias)])
        attend(query[b], table, reach(b, table), scale, out[b], notes[b])
    return out.to(query.dtype), notes[..., 0].contiguous()


def forward(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float, is_causal: bool
) -> tuple[Tensor, Tensor]:
    stop = 1 if is_causal else key.shape[2]
    return by_row(query, key, value, bias, scale, lambda _, table: Near(table.blocks, 0, 0, stop, int(is_causal), 0))
