"""`attend` over a band of keys that moves with the query, and the first few keys. It costs only the band."""

from typing import Any

import torch
from torch import Tensor

from kattn import backends
from kattn.ops.attend import Partial
from kattn.runtime import fake_attention, opaque


def banded(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    start: Tensor,
    stop: Tensor,
    *,
    width: int,
    first: int,
    scale: float,
    bias: Tensor | None = None,
) -> Partial:
    """Query i sees the keys below stop[b, i] that are among the `first`, or at start[b, i] or later.

    `start` [B, Lq] is at least `first`. Neither limit falls, and n queries after any start, `stop` is at most
    `width` + n above it. `bias` [B, 1, Lk] is a constant.
    """
    return _Banded.apply(query, key, value, bias, start, stop, width, first, scale, backends.current())


@opaque(fake_attention)
def banded_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    start: Tensor,
    stop: Tensor,
    width: int,
    first: int,
    scale: float,
    backend: str,
) -> tuple[Tensor, Tensor]:
    kernels = backends.find("banded", backend, query, key, value)
    return kernels.forward(query, key, value, bias, start, stop, width, first, scale)


@opaque(lambda query, key, value, *_: [x.new_empty(x.shape) for x in (query, key, value)])
def banded_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    start: Tensor,
    stop: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor,
    width: int,
    first: int,
    scale: float,
    backend: str,
) -> list[Tensor]:
    kernels = backends.find("banded", backend, query, key, value)
    return kernels.backward(query, key, value, bias, start, stop, out, lse, grad_out, grad_lse, width, first, scale)


class _Banded(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        start: Tensor,
        stop: Tensor,
        width: int,
        first: int,
        scale: float,
        backend: str,
    ) -> Partial:
        out, lse = banded_forward(query, key, value, bias, start, stop, width, first, scale, backend)
        ctx.save_for_backward(query, key, value, bias, start, stop, out, lse)
        ctx.options = (width, first, scale, backend)
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        grads = banded_backward(*ctx.saved_tensors, *(grad_out, grad_lse, *ctx.options))
        return *grads, None, None, None, None, None, None, None
