"""`attend`, in fp32."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kattn.backends.numba import gradients, thin
from kattn.backends.numba.attention import Near, attend
from kattn.backends.numba.gradients import Pattern
from kattn.backends.numba.launching import rows, writable
from kattn.backends.numba.tables import Table
from kattn.runtime import fresh, spans

_SLAB = 2**19  # numbers in the rows, or in the keys of the heads, that are copied or packed at a time
_FEW = 256  # keys, or queries to a key head; more of both repay packing the keys


def _slabs(*tensors: Any) -> Iterator[list[Any]]:
    """A few rows of the batch at a time, as the heads of one. That copies a strided tensor, and views a dense one."""
    for part in spans(len(tensors[0]), max(_SLAB // max(x[0].numel() for x in tensors if x is not None), 1)):
        yield [None if x is None else x[part].flatten(0, 1) for x in tensors]


def forward_thin(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    scale: float,
    limits: Tensor | None = None,
    first: int = 0,
) -> tuple[Tensor, Tensor]:
    """`limits` [B, Hkv, 2, Lq] and `first` make a band, as `thin.attend` says."""
    out, lse = writable(query.dtype, *query.shape[:3], value.shape[3]), fresh(*query.shape[:3])
    for *tensors, outs, lses, band in _slabs(query, key, value, _by_head(bias, key), out, lse, limits):
        thin.attend(tensors, scale, outs, lses, band, first)
    return out.to(query.dtype), lse


def _forward_packed(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float, is_causal: bool
) -> tuple[Tensor, Tensor]:
    out, notes = writable(query.dtype, *query.shape[:3], value.shape[3]), fresh(*query.shape[:3], 2)
    group, table = query.shape[1] // key.shape[1], None
    for tensors in _slabs(query, out, notes, key, value, _by_head(bias, key)):
        # Few heads at a time, so that their table is still in the cache, and its pages are faulted in once.
        for heads in spans(len(tensors[3]), max(_SLAB // key[0, 0].numel(), torch.get_num_threads())):
            own = [x[heads.start * group : heads.stop * group] for x in tensors[:3]]
            keys: Any = [None if x is None else x[heads] for x in tensors[3:]]
            table = table if table is not None and len(table.words) == len(keys[0]) else Table(keys[0], keys[1])
            table.truncate(0)
            table.append(*keys)
            attend(own[0], table, Near(table.blocks, 0, *_stops(key, is_causal)), scale, own[1], own[2])
    return out.to(query.dtype), notes[..., 0].contiguous()


def backward_in_ranges(
    queries: tuple[Tensor, ...],
    keys: tuple[Tensor, Tensor, Tensor | None],
    scale: float,
    pattern: Pattern,
    limits: Tensor | None = None,
) -> list[Tensor]:
    query, (key, value, bias) = queries[0], keys
    is_summed = query.shape[1] // key.shape[1] * query.shape[2] > gradients.STRETCH
    grads = [writable(torch.float32 if is_summed else x.dtype, *x.shape) for x in (key, value)]
    grads, grad_bias = [writable(query.dtype, *query.shape), *grads], fresh(*key.shape[:3])
    for *tensors, own, band in _slabs(*queries, key, value, _by_head(bias, key), *grads, grad_bias, limits):
        pattern = pattern if band is None else pattern._replace(limits=rows(band))
        own.copy_(gradients.backward(tensors[:5], tensors[5:8], tensors[8:], pattern, scale))
    return [grad.to(x.dtype) for grad, x in zip(grads, (query, key, value))] + [grad_bias]


def _by_head(bias: Tensor | None, key: Tensor) -> Tensor | None:
    return None if bias is None else bias.expand(key.shape[:3])


def _stops(key: Tensor, is_causal: bool) -> tuple[int, int]:
    """The first query's, and the step to each next."""
    return (1, 1) if is_causal else (key.shape[2], 0)


def forward(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float, is_causal: bool
) -> tuple[Tensor, Tensor]:
    count = query.shape[1] // key.shape[1] * query.shape[2]
    if is_causal or min(count, key.shape[2]) > _FEW:
        return _forward_packed(query, key, value, bias, scale, is_causal)
    out, lse = forward_thin(query.reshape(*key.shape[:2], count, -1), key, value, bias, scale)  # to fill the lanes
    return out.view(*query.shape[:3], -1), lse.view(query.shape[:3])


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
    pattern = Pattern(gradients.RANGES, *_stops(key, is_causal))
    return backward_in_ranges((query, out, lse, grad_out, grad_lse), (key, value, bias), scale, pattern)
