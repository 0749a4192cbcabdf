"""`attend`, in fp32."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from kattn.backends.numba import gradients
from kattn.backends.numba.attention import Near, attend
from kattn.backends.numba.gradients import Pattern
from kattn.backends.numba.tables import Table
from kattn.runtime import fresh, spans

Reach = Callable[[int], Pattern]
"""Which keys the queries of a row of the batch see."""

_SLAB = 2**19  # numbers in the keys of the rows, or of the heads, that are packed at a time


def _slabs(key: Tensor, is_shared: bool) -> Iterator[slice]:
    """Rows of the batch that can go as the heads of one, if their pattern `is_shared`."""
    return spans(len(key), max(_SLAB // key[0].numel(), 1) if is_shared else 1)


def _heads(x: Any, rows: slice) -> Any:
    return None if x is None else x[rows].flatten(0, 1)


def forward_by_rows(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float, reach: Reach, is_shared: bool
) -> tuple[Tensor, Tensor]:
    out = fresh(*query.shape[:3], value.shape[3])
    notes, bias = out.new_empty(*query.shape[:3], 2), None if bias is None else bias.expand(key.shape[:3])
    group, table = query.shape[1] // key.shape[1], None
    for rows in _slabs(key, is_shared):
        tensors, pattern = [_heads(x, rows) for x in (key, value, bias, query, out, notes)], reach(rows.start)
        # Few heads at a time, so that their table is still in the cache, and its pages are faulted in once.
        for heads in spans(len(tensors[0]), max(_SLAB // key[0, 0].numel(), torch.get_num_threads())):
            keys: Any = [None if x is None else x[heads] for x in tensors[:3]]
            own = [x[heads.start * group : heads.stop * group] for x in tensors[3:]]
            table = table if table is not None and len(table.words) == len(keys[0]) else Table(keys[0], keys[1])
            table.truncate(0)
            table.append(*keys)
            attend(own[0], table, Near(table.blocks, *pattern[1:6]), scale, own[1], own[2])
    return out.to(query.dtype), notes[..., 0].contiguous()


def backward_by_rows(
    queries: tuple[Tensor, ...],
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    scale: float,
    reach: Reach,
    is_shared: bool,
) -> list[Tensor]:
    keys, found = (key, value, None if bias is None else bias.expand(key.shape[:3])), []
    for rows in _slabs(key, is_shared):
        sides: Any = (tuple(_heads(x, rows) for x in side) for side in (queries, keys))
        grads = gradients.backward(next(sides), next(sides), reach(rows.start), scale)
        found.append([grad.unflatten(0, (rows.stop - rows.start, -1)) for grad in grads])
    *grads, grad_bias = (parts[0] if len(parts) == 1 else torch.cat(parts) for parts in zip(*found))
    return [grad.to(x.dtype) for grad, x in zip(grads, (queries[0], key, value))] + [grad_bias]


def _reach(key: Tensor, is_causal: bool) -> Reach:
    return lambda _: Pattern(stop=1 if is_causal else key.shape[2], step=int(is_causal))


def forward(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float, is_causal: bool
) -> tuple[Tensor, Tensor]:
    return forward_by_rows(query, key, value, bias, scale, _reach(key, is_causal), True)


def backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor,
    scale: float,
    is_causal: bool,
    wanted: list[bool],
) -> list[Tensor]:
    return backward_by_rows(
        (query, out, lse, grad_out, grad_lse), key, value, bias, scale, _reach(key, is_causal), True
    )
