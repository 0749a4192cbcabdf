"""`cluster` and `attend_clusters`."""

from typing import Any

from torch import Tensor

from kattn.backends.index import Routing
from kattn.backends.numba import attention
from kattn.backends.numba.launching import NO_ROWS, dense, rows
from kattn.backends.numba.routing import Far
from kattn.backends.numba.tables import Table as Table
from kattn.backends.numba.tree import cluster as cluster


def attend(
    query: Tensor,
    near: Table,
    index: Any,
    routing: Routing | None,
    out: Tensor,
    scale: float,
    stops: Tensor | None,
) -> Tensor:
    notes, step = out.new_empty(*query.shape[:2], 2), int(near.length > 0)
    stops = None if stops is None else stops.int().contiguous()
    first_stop = near.length - step * (query.shape[1] - 1)
    reach = attention.Near(near.blocks, 0, 0 if stops is None else stops.data_ptr(), first_stop, step, 0)
    if index is None or routing is None:
        attention.attend(query, near, reach, scale, out, notes)
    else:
        thresholds, most, homes = routing
        thresholds, risk = dense(thresholds), dense(index.risk).contiguous()
        tables = (index.members.blocks, index.landmarks.blocks, index.gauge.blocks)
        strides = thresholds.stride(0), thresholds.stride(1) if thresholds.shape[1] > 1 else 0
        far = Far(
            *tables,
            risk.data_ptr(),
            index.strange,
            thresholds.data_ptr(),
            *strides,
            most,
            NO_ROWS if homes is None else rows(homes),
        )
        attention.attend(query, near, reach, scale, out, notes, far)
    return notes[..., 1]
