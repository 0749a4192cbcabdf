"""`cluster` and `attend_clusters`, without gradients."""

from typing import Any

from torch import Tensor

from kattn.backends.index import Routing
from kattn.backends.numba import attention
from kattn.backends.numba.launching import NO_ROWS, dense, rows
from kattn.backends.numba.routing import Far
from kattn.backends.numba.tables import Table as Table
from kattn.backends.numba.tree import cluster as cluster


def attend(*arguments: Any) -> Tensor:
    return attend_noted(*arguments)[..., 1]


def attend_noted(
    query: Tensor,
    near: Table,
    index: Any,
    routing: Routing | None,
    out: Tensor | None,
    scale: float,
    stops: Tensor | None,
    other_lse: Tensor | None = None,
    routes: Tensor | None = None,
) -> Tensor:
    """Returns each query's log-sum-exp and count of clusters.

    For ungrouped heads, `other_lse` [N, Lq] is the weight of keys attended elsewhere, and `routes` [N, words, Lq] asks
    for a bit for each chosen cluster in place of an output.
    """
    notes, step = near.words.new_empty(*query.shape[:2], 2), int(near.length > 0)
    stops = None if stops is None else stops.int().contiguous()
    first_stop = near.length - step * (query.shape[1] - 1)
    reach = attention.Near(near.blocks, 0 if stops is None else stops.data_ptr(), first_stop, step)
    if index is None or routing is None:
        attention.attend(query, near, reach, scale, out, notes)
        return notes
    thresholds, risk = dense(routing.thresholds), dense(index.risk).contiguous()
    other_lse = None if other_lse is None else dense(other_lse)[..., None]
    tables = (
        index.members.blocks,
        index.landmarks.blocks,
        index.gauge.blocks,
        index.scouts.blocks,
        index.labels.data_ptr(),
    )
    strides = thresholds.stride(0), thresholds.stride(1) if thresholds.shape[1] > 1 else 0
    places = 0 if routing.places is None else routing.places.data_ptr()
    optional = (NO_ROWS if x is None else rows(x) for x in (other_lse, routes))
    far = Far(*tables, risk.data_ptr(), index.strange, thresholds.data_ptr(), *strides, routing.most, places, *optional)
    attention.attend(query, near, reach, scale, out, notes, far)
    return notes
