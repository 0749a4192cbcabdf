"""`attend`, in fp32."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kattn.backends.numba import gradients, thin
from kattn.backends.numba.attention import Near, attend
from kattn.backends.numba.gradients import Pattern
from kattn.backends.numba.launching import writable
from kattn.backends.numba.tables import Table
from kattn.runtime import fresh, spans

_SLAB = 2**19  # numbers in the rows, or in the keys of the heads, that are copied or packed at a time
_FEW = 256  # keys, or queries to a key head; more of both repay packing the keys


class Reach(NamedTuple):
    """Which keys each query sees, as in `Near`."""

    stop: int = 0
    step: int = 0
    first: int = 0
    limits: Tensor | None = None  # [B, Hkv, 2, Lq] in int32, dense: the starts and the stops

    def fields(self, limits: Tensor | None) -> tuple[int, ...]:
        """Those that `Near` and `Pattern` share, for some heads of its `limits`."""
        if limits is None:
            return 0, 0, self.stop, self.step, self.first, 0
        return limits.data_ptr(), limits[0, 1].data_ptr(), 0, 0, self.first, limits.stride(0)


def _slabs(*tensors: Any) -> Iterator[list[Any]]:
    """A few rows of the batch at a time, as the heads of one. That copies a strided tensor, and views a dense one."""
    for rows in spans(len(tensors[0]), max(_SLAB // max(x[0].numel() for x in tensors if x is not None), 1)):
        yield [None if x is None else x[rows].flatten(0, 1) for x in tensors]


def forward_in_reach(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float, reach: Reach
) -> tuple[Tensor, Tensor]:
    out, notes = writable(query.dtype, *query.shape[:3], value.shape[3]), fresh(*query.shape[:3], 2)
    bias, group, table = None if bias is None else bias.expand(key.shape[:3]), query.shape[1] // key.shape[1], None
    for tensors in _slabs(query, out, notes, key, value, bias, reach.limits):
        # Few heads at a time, so that their table is still in the cache, and its pages are faulted in once.
        for heads in spans(len(tensors[3]), max(_SLAB // key[0, 0].numel(), torch.get_num_threads())):
            own = [x[heads.start * group : heads.stop * group] for x in tensors[:3]]
            keys: Any = [None if x is None else x[heads] for x in tensors[3:]]
            table = table if table is not None and len(table.words) == len(keys[0]) else Table(keys[0], keys[1])
            table.truncate(0)
            table.append(*keys[:3])
            attend(own[0], table, Near(table.blocks, *reach.fields(keys[3])), scale, own[1], own[2])
    return out.to(query.dtype), notes[..., 0].contiguous()


def backward_in_reach(
    queries: tuple[Tensor, ...], key: Tensor, value: Tensor, bias: Tensor | None, scale: float, reach: Reach
) -> list[Tensor]:
    query, bias = queries[0], None if bias is None else bias.expand(key.shape[:3])
    is_summed = query.shape[1] // key.shape[1] * query.shape[2] > gradients.STRETCH
    grads = [writable(torch.float32 if is_summed else x.dtype, *x.shape) for x in (key, value)]
    grads, grad_bias = [writable(query.dtype, *query.shape), *grads], fresh(*key.shape[:3])
    for *tensors, own, limits in _slabs(*queries, key, value, bias, *grads, grad_bias, reach.limits):
        pattern = Pattern(gradients.RANGES, *reach.fields(limits))  # type: ignore[arg-type]
        own.copy_(gradients.backward(tensors[:5], tensors[5:8], tensors[8:], pattern, scale))
    return [grad.to(x.dtype) for grad, x in zip(grads, (query, key, value))] + [grad_bias]


def _reach(key: Tensor, is_causal: bool) -> Reach:
    return Reach(stop=1 if is_causal else key.shape[2], step=int(is_causal))


def forward(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float, is_causal: bool
) -> tuple[Tensor, Tensor]:
    count = query.shape[1] // key.shape[1] * query.shape[2]
    if is_causal or min(count, key.shape[2]) > _FEW:
        return forward_in_reach(query, key, value, bias, scale, _reach(key, is_causal))
    out, lse = writable(query.dtype, *key.shape[:2], count, value.shape[3]), fresh(*key.shape[:2], count)
    grouped, bias = query.reshape(*key.shape[:2], count, -1), None if bias is None else bias.expand(key.shape[:3])
    for keys, queries, values, offsets, outs, lses in _slabs(key, grouped, value, bias, out, lse):
        thin.attend(queries, keys, values, offsets, scale, outs, lses)
    return out.view(*query.shape[:3], -1).to(query.dtype), lse.view(query.shape[:3])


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
    return backward_in_reach((query, out, lse, grad_out, grad_lse), key, value, bias, scale, _reach(key, is_causal))
